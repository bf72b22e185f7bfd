"""The sizes of the values along the model, and which of those values is the culprit."""

import math
from collections.abc import Container, Mapping
from typing import NamedTuple

from closecall.align.alignment import Alignment
from closecall.align.gaps import observed_distance
from closecall.align.names import public_module
from closecall.align.values import ancestors
from closecall.judge.pictures.chain import Chains, thinned
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.graph import Node, Origin
from closecall.types.pictures import Curve, Point
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.trace import Kind

# Before any fault, constants that were folded or rounded leave gaps of a few rounding errors.
_FOLDING = 4
# An op that multiplies its operands' error by this has lost digits of its own.
_JUMP = 4


class Run(NamedTuple):
    # With exact values, and with the real values that the plain run's decisions give.
    nodes: list[Node]
    reals: list[Node]
    # Whether code without a shadow lies upstream, so that the exact value is not exact.
    unshadowed: list[bool]
    cotangents: Container[int]

    def error(self, index: int) -> float | None:
        node = self.nodes[index]
        unrounded = node.origin.stored or node.precision.is_double or index in self.cotangents
        if self.unshadowed[index] or (unrounded and not node.error):
            return None
        return node.relative_error


class Reference(NamedTuple):
    """What the plotted run is compared with. An audit has none."""

    run: Run
    alignment: Alignment


class Plotter:
    def __init__(
        self,
        finding: Finding,
        run: Run,
        results: Mapping[int, TensorFinding],
        reference: Reference | None = None,
        renamed: Mapping[str, str] | None = None,
    ) -> None:
        """`results` is by node. `renamed` has this side's name for each of the reference's."""
        self._finding, self._run, self._nodes, self._results = finding, run, run.nodes, results
        self._reference = reference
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
            apart = [
                i
                for i, point in enumerate(points)
                if (point.exact_difference or 0) > EQUAL_IN_FLOAT64
            ]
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
        # If this value is right, the culprit is the reference's op of that name, which is left out.
        node = self._nodes[alike[0]]
        computes = node.origin is Origin.COMPUTED and node.overwrites is None
        return None if computes and self._finding.verdict is Verdict.DIFFERENT else alike[0]

    def _shows_it(self, index: int) -> bool:
        """A line may run many times, and only some of those be at fault."""
        node = self._nodes[index]
        if self._reference is None or self._finding.verdict is Verdict.IMPRECISE:
            before = (self._nodes[parent].relative_error for parent in node.parents)
            return node.relative_error > _JUMP * max(before, default=0.0)
        found = self._reference.alignment.match(index, EQUAL_IN_FLOAT64)
        if self._finding.verdict is Verdict.ROUNDING:
            return bool(found and self._reference.run.nodes[found.node].bits != node.bits)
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
        """Elsewhere, a value that is far from another simply stands for something else."""
        if self._finding.verdict not in (Verdict.DIFFERENT, Verdict.INCONCLUSIVE):
            return False
        if self._culprit is not None:
            return index >= self._culprit
        phase = (self._finding.culprit or Culprit()).phase
        return phase != "backward" or self._nodes[index].place.phase == phase

    def _compared(self, index: int, point: Point) -> Point:
        if self._reference is None:
            return point
        candidate, reference, node = self._run, self._reference.run, self._nodes[index]
        free = self._may_differ(index) or candidate.unshadowed[index]
        within = math.inf if free else _FOLDING * max(node.relative_error, node.roundoff)
        if (found := self._reference.alignment.match(index, within)) is None:
            whole = (
                None if candidate.unshadowed[index] else self._reference.alignment.as_slice(index)
            )
            if whole and (free or whole.size <= EQUAL_IN_FLOAT64):
                return point._replace(exact_difference=whole.size, exact_at_least=True)
            return point
        observed = observed_distance(
            candidate.reals[index], reference.reals[found.node], found.exact
        )
        shadowed = not (candidate.unshadowed[index] or reference.unshadowed[found.node])
        return Point(
            *point[:3],
            difference=observed and observed.size,
            exact_difference=found.exact.size if shadowed else None,
            reference_error=reference.error(found.node),
            candidate_error=point.candidate_error,
            difference_at_least=bool(observed and observed.at_least),
            exact_at_least=shadowed and found.exact.at_least,
        )
