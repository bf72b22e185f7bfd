"""The values along the model: one chain of ops, so that each point is computed from the last."""

import functools
import math
from collections.abc import Mapping

from closecall.judge.matching import vanishes
from closecall.judge.names import unwrapped_module
from closecall.judge.pictures.counterparts import Counterparts
from closecall.judge.pictures.gaps import SAME, Run, sampled_gap
from closecall.model.finding import Finding, TensorFinding, Verdict
from closecall.model.graph import Node, Origin
from closecall.model.pictures import Curve, Point
from closecall.model.trace import Kind

# In each pass. More would be closer together than a screen can show.
_MOST_POINTS = 200
# Before any fault, constants that were folded or rounded leave gaps of a few rounding errors.
_FOLDING = 4


@functools.lru_cache(maxsize=4096)
def _public(module: str | None) -> str | None:
    return unwrapped_module(module or "") or None


def _is_drawn(node: Node) -> bool:
    """Views repeat their base, and masks and tables are not on the way through the model."""
    flows = node.live or node.place.phase == "backward"
    made = node.origin is not Origin.VIEW and not node.origin.stored
    return bool(made and flows and node.roundoff and node.fingerprint.numel)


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
        self._culprit = self._culprit_node(renamed or {})
        self._reached = set() if self._culprit is None else {self._culprit}
        for index in range(min(self._reached, default=len(run.nodes)), len(run.nodes)):
            if not self._reached.isdisjoint(run.nodes[index].parents):
                self._reached.add(index)

    def draw(self, *, replayed: bool) -> tuple[Curve | None, tuple[Point, ...]]:
        """The curve, and the last value of each module."""
        drawn = [index for index, node in enumerate(self._nodes) if _is_drawn(node)]
        depths, behind = self._depths(drawn)
        points: list[Point] = []
        length, marked = 0, None
        for phase, kind in (("forward", Kind.OUTPUT), ("backward", Kind.GRADIENT)):
            ends = [index for index, tensor in self._results.items() if tensor.kind == kind]
            if not ends:
                continue
            end = max(ends, key=lambda i: (i in self._reached, self._is_worst(i), depths[i]))
            chain = self._chain(end, behind)
            first = next((index for index in chain if index in self._reached), None)
            for index in _thinned(chain, first):
                if index == first and marked is None:
                    marked = len(points)
                points.append(self._point(index))
            if marked is None and end in self._reached:
                marked = len(points)
            points.append(_result_point(phase, self._results[end]))
            length += len(chain) + 1
        culprit = self._finding.culprit
        if self._culprit is None and culprit and self._finding.verdict is Verdict.DIFFERENT:
            # The culprit is a step of the reference that the candidate leaves out.
            apart = (i for i, point in enumerate(points) if (point.exact_difference or 0) > SAME)
            marked = next(apart, None)
        curve = Curve(
            points=tuple(points),
            length=length,
            marked=marked,
            marked_as=(culprit.op, culprit.module) if culprit else (None, None),
            replayed=replayed,
        )
        places = ((self._nodes[index].place, index) for index in drawn)
        last = {place.module: index for place, index in places if place.phase == "forward"}
        last.pop(None, None)
        return curve if points else None, tuple(map(self._point, sorted(last.values())))

    def _is_worst(self, index: int) -> bool:
        tensor = self._results[index]
        return tensor.kind == Kind.OUTPUT and tensor == self._finding.worst

    def _depths(self, drawn: list[int]) -> tuple[list[int], list[int | None]]:
        """Each node's longest chain within its pass, and the parent that it runs through."""
        nodes = self._nodes
        depths: list[int] = [0] * len(nodes)
        behind: list[int | None] = [None] * len(nodes)
        for index in drawn:
            depths[index] = 1
        if self._culprit is not None:
            culprit = nodes[self._culprit]
            # A chain that began at a weight or a mask would leave out the model before it.
            if culprit.origin.stored or not (culprit.live or culprit.place.phase == "backward"):
                for index in self._reached:
                    depths[index] *= 2
            else:
                depths[self._culprit] += len(nodes)
        for index, node in enumerate(nodes):
            deepest = 0
            for parent in node.parents:
                if depths[parent] > deepest and nodes[parent].place.phase == node.place.phase:
                    deepest, behind[index] = depths[parent], parent
            depths[index] += deepest
        return depths, behind

    def _chain(self, end: int | None, behind: list[int | None]) -> list[int]:
        chain = []
        while end is not None:
            if _is_drawn(node := self._nodes[end]) and not vanishes(node):
                chain.append(end)
            end = behind[end]
        return chain[::-1]

    def _culprit_node(self, renamed: Mapping[str, str]) -> int | None:
        culprit, nodes = self._finding.culprit, self._nodes
        if culprit is None:
            return None
        if culprit.op is None:
            name = renamed.get(culprit.tensor or "", culprit.tensor)
            return next((i for i, node in enumerate(nodes) if name and node.name == name), None)
        alike = [
            index
            for index, node in enumerate(nodes)
            if node.op == culprit.op
            and (node.place.phase, node.place.source) == (culprit.phase, culprit.source)
            and _public(node.place.module) in (None, culprit.module)
        ]
        return next(
            (index for index in alike if self._shows_it(index)), alike[0] if alike else None
        )

    def _shows_it(self, index: int) -> bool:
        """A line may run many times, and only some of those be at fault."""
        node = self._nodes[index]
        if self._counterparts is None or self._finding.verdict is Verdict.IMPRECISE:
            before = (self._nodes[parent].relative_error for parent in node.parents)
            return node.relative_error > _FOLDING * max(before, default=0.0)
        found = self._counterparts.find(index, SAME)
        if self._finding.verdict is Verdict.ROUNDING:
            return bool(found and self._counterparts.theirs.nodes[found.node].bits != node.bits)
        return found is None

    def _point(self, index: int) -> Point:
        if index not in self._points:
            node = self._nodes[index]
            place = node.place.phase, _public(node.place.module), node.op
            point = Point(*place, candidate_error=self._run.error(index))
            self._points[index] = self._compared(index, point)
        return self._points[index]

    def _compared(self, index: int, point: Point) -> Point:
        if self._counterparts is None:
            return point
        node, theirs = self._nodes[index], self._counterparts.theirs
        unplaced = self._culprit is None and not self._finding.verdict.safe
        free = unplaced or index in self._reached or self._run.tainted[index]
        within = math.inf if free else _FOLDING * max(node.relative_error, node.roundoff)
        if (found := self._counterparts.find(index, within)) is None:
            return point
        mine, its = self._run.reals[index], theirs.reals[found.node]
        observed = sampled_gap(mine, its, exact=False) if found.sampled else None
        if not observed:
            # A sample can miss the few elements that differ. The hash cannot.
            observed = 0.0 if mine.bits == its.bits and mine.bits else None
        exact = not (self._run.tainted[index] or theirs.tainted[found.node])
        return point._replace(
            difference=observed,
            exact_difference=found.gap if exact else None,
            reference_error=theirs.error(found.node),
            at_least=exact and not found.sampled,
        )


def _thinned(chain: list[int], culprit: int | None) -> list[int]:
    """Evenly spaced, but with the culprit and its neighbours."""
    step = math.ceil(len(chain) / _MOST_POINTS) or 1
    at = chain.index(culprit) if culprit is not None else 0
    return [index for i, index in enumerate(chain) if i % step == 0 or abs(i - at) <= 1]


def _result_point(phase: str, tensor: TensorFinding) -> Point:
    sizes = tensor.difference, tensor.exact_difference
    errors = tensor.reference_error, tensor.candidate_error
    return Point(phase, None, tensor.name, *sizes, *errors, is_result=True)
