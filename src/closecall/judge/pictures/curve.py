"""The sizes of the values along the model, and which of those values is the culprit."""

import math
from collections.abc import Mapping

from closecall.align.values import ancestors
from closecall.judge.pictures.chain import Chains, thinned
from closecall.judge.pictures.counterparts import Counterparts, public_module
from closecall.judge.pictures.gaps import SAME, Run, observed_gap
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.graph import Origin
from closecall.types.pictures import Curve, Point
from closecall.types.trace import Kind

# Before any fault, constants that were folded or rounded leave gaps of a few rounding errors.
_FOLDING = 4
# An op that multiplies its operands' error by this has lost digits of its own.
_JUMP = 4


class Plotter:
    def __init__(
        self,
        finding: Finding,
        run: Run,
        results: Mapping[int, TensorFinding],
        counterparts: Counterparts | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """`results` is by node. `renamed` has this side's name for each of the reference's."""
        self._finding, self._run, self._nodes, self._results = finding, run, run.nodes, results
        self._counterparts = counterparts
        self._points: dict[int, Point] = {}
        self._culprit = self._node_of(finding.culprit or Culprit(), renamed or {})
        self._chains = Chains(run.nodes, run.cotangents, self._culprit)

    def curve(self, *, replayed: bool) -> Curve | None:
        points: list[Point] = []
        length, marked, reached = 0, None, self._chains.reached
        for phase in ("forward", "backward"):
            if (end := self._end(backward=phase == "backward")) is None:
                continue
            chain = self._chains.to(end)
            first = next((index for index in chain if index in reached), None)
            for index in thinned(chain, first):
                if index == first and marked is None:
                    marked = len(points)
                points.append(self._point(index)._replace(phase=phase))
            if marked is None and end in reached:
                marked = len(points)
            results = self._closing(self._results[end])
            points += (tensor.as_point(phase) for tensor in results)
            length += len(chain) + len(results)
        if not points:
            return None
        culprit = self._finding.culprit or Culprit()
        if marked is None and self._finding.verdict is Verdict.DIFFERENT:
            # A mode, a tie or a step that was left out has no value of its own.
            apart = [i for i, point in enumerate(points) if (point.exact_difference or 0) > SAME]
            inside = (index for index in apart if points[index].is_within(culprit.module))
            marked = next(inside, apart[0] if apart else None)
        return Curve(
            points=tuple(points),
            length=length,
            marked=marked,
            marked_as=(culprit.op, culprit.module),
            replayed=replayed,
        )

    def modules(self) -> tuple[Point, ...]:
        """The last value of each. An op's further outputs, such as a norm's mean, do not count."""
        last = {
            node.place.module: index
            for index, node in enumerate(self._nodes)
            if self._chains.flowing[index] and node.place.phase == "forward" and not node.output
        }
        last.pop(None, None)
        return tuple(map(self._point, sorted(last.values())))

    def _end(self, *, backward: bool) -> int | None:
        def rank(index: int) -> tuple[int, bool, int]:
            tensor = self._results[index]
            return tensor.verdict.severity, tensor.kind != Kind.AFTER, self._chains.lengths[index]

        ends = (i for i, t in self._results.items() if (t.kind == Kind.GRADIENT) == backward)
        return max(ends, key=rank, default=None)

    def _closing(self, end: TensorFinding) -> list[TensorFinding]:
        """No chain leads to a gradient that the candidate never computes."""
        worst = self._finding.worst
        if worst and worst.kind == end.kind and worst.verdict.severity > end.verdict.severity:
            return [end, worst]
        return [end]

    def _node_of(self, culprit: Culprit, renamed: Mapping[str, str]) -> int | None:
        if culprit.op is None:
            name = renamed.get(culprit.tensor or "", culprit.tensor)
            named = (i for i, node in enumerate(self._nodes) if name and node.name == name)
            return next(named, None) if culprit.phase == "state" else None
        alike = [
            index
            for index, node in enumerate(self._nodes)
            if node.op == culprit.op
            and (node.place.phase, node.place.source) == (culprit.phase, culprit.source)
            and public_module(node.place.module) in (None, culprit.module)
        ]
        if len(alike) > 1:
            wrong = [i for i, tensor in self._results.items() if not tensor.verdict.safe]
            upstream = ancestors(self._nodes, wrong or list(self._results))
            alike = [index for index in alike if index in upstream] or alike
        if (shown := next(filter(self._shows_it, alike), None)) is not None or not alike:
            return shown
        # A value that is right is not the one meant: that is a namesake which we leave out.
        node = self._nodes[alike[0]]
        computes = node.origin is Origin.COMPUTED and node.overwrites is None
        return None if computes and self._finding.verdict is Verdict.DIFFERENT else alike[0]

    def _shows_it(self, index: int) -> bool:
        """A line may run many times, and only some of those be at fault."""
        node = self._nodes[index]
        if self._counterparts is None or self._finding.verdict is Verdict.IMPRECISE:
            before = (self._nodes[parent].relative_error for parent in node.parents)
            return node.relative_error > _JUMP * max(before, default=0.0)
        found = self._counterparts.find(index, SAME)
        if self._finding.verdict is Verdict.ROUNDING:
            return bool(found and self._counterparts.theirs.nodes[found.node].bits != node.bits)
        return found is None

    def _point(self, index: int) -> Point:
        if index not in self._points:
            node = self._nodes[index]
            name = "cotangent" if index in self._run.cotangents else node.name or node.op
            place = (
                node.place.phase,
                None if node.origin.stored else public_module(node.place.module),
            )
            point = Point(*place, name, candidate_error=self._run.error(index))
            self._points[index] = self._compared(index, point)
        return self._points[index]

    def _may_differ(self, index: int) -> bool:
        """Elsewhere, a value that is far from another is simply not its counterpart."""
        if self._finding.verdict not in (Verdict.DIFFERENT, Verdict.INCONCLUSIVE):
            return False
        if self._culprit is not None:
            return index >= self._culprit
        phase = (self._finding.culprit or Culprit()).phase
        return phase != "backward" or self._nodes[index].place.phase == phase

    def _compared(self, index: int, point: Point) -> Point:
        if self._counterparts is None:
            return point
        ours, theirs, node = self._run, self._counterparts.theirs, self._nodes[index]
        free = self._may_differ(index) or ours.tainted[index]
        within = math.inf if free else _FOLDING * max(node.relative_error, node.roundoff)
        if (found := self._counterparts.find(index, within)) is None:
            whole = None if ours.tainted[index] else self._counterparts.as_slice(index)
            if whole and (free or whole.size <= SAME):
                return point._replace(exact_difference=whole.size, exact_at_least=True)
            return point
        observed = observed_gap(ours.reals[index], theirs.reals[found.node], found.exact)
        shadowed = not (ours.tainted[index] or theirs.tainted[found.node])
        return Point(
            *point[:3],
            difference=observed and observed.size,
            exact_difference=found.exact.size if shadowed else None,
            reference_error=theirs.error(found.node),
            candidate_error=point.candidate_error,
            difference_at_least=bool(observed and observed.at_least),
            exact_at_least=shadowed and found.exact.at_least,
        )
