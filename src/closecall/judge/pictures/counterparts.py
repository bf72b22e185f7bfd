"""For a value of the candidate, the reference's value that stands for the same thing.

`Matching` pairs equal values, so it ends at a fault. A picture must go on beyond it.
"""

import bisect
import math
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import NamedTuple

from closecall.align.names import unwrapped_module
from closecall.judge.pictures.gaps import RELATED, SAME, Gap, Run, exact_gap, least_gap, sampled_gap
from closecall.judge.pictures.twins import find_twins
from closecall.types.graph import Fingerprint, Node, Origin

# How many values to try on each side of the one that is nearest in magnitude.
_NEIGHBOURS = 3


class Counterpart(NamedTuple):
    node: int
    exact: Gap


@lru_cache(maxsize=4096)
def public_module(module: str | None) -> str | None:
    return unwrapped_module(module or "") or None


class _Shelves:
    """One side's float values, by their number of elements and then by magnitude."""

    def __init__(self, nodes: list[Node]) -> None:
        self._shelves: dict[int, list[tuple[float, int]]] = {}
        for index, node in enumerate(nodes):
            if node.roundoff and node.origin is not Origin.VIEW:
                sums = node.fingerprint
                self._shelves.setdefault(sums.numel, []).append((sums.magnitude, index))
        for shelf in self._shelves.values():
            shelf.sort()

    def near(self, node: Node) -> list[int]:
        shelf = self._shelves.get(node.fingerprint.numel, [])
        middle = bisect.bisect_left(shelf, (node.fingerprint.magnitude, 0))
        return [index for _, index in shelf[max(middle - _NEIGHBOURS, 0) : middle + _NEIGHBOURS]]


class Counterparts:
    def __init__(self, ours: Run, theirs: Run, results: Iterable[tuple[int, int]]) -> None:
        """`results` has our node and theirs for each result."""
        self.theirs = theirs
        self._mine, self._its = ours.nodes, theirs.nodes
        self._twins = find_twins(self._mine, self._its, results)
        self._sliced: dict[object, Gap | None] = {}

    @cached_property
    def _their_shelves(self) -> _Shelves:
        return _Shelves(self._its)

    @cached_property
    def _our_shelves(self) -> _Shelves:
        return _Shelves(self._mine)

    def find(self, index: int, within: float) -> Counterpart | None:
        """None for a value that only we compute, or whose counterpart is beyond `within`."""
        node, twin = self._mine[index], None
        if (other := self._twins.get(index)) is not None:
            twin = self._measured(node, other, twins=True)
            alike = node.op == self._its[other].op and twin.exact.size <= min(within, RELATED)
            if alike or twin.exact.size <= SAME:
                return twin
        found = self._equal(node) or self._nearest(node, within)
        if twin and twin.exact.size <= within:
            # A value that is merely in another order is no better a counterpart than the twin.
            nearer = found and found.exact.aligned and found.exact.size < twin.exact.size
            return found if nearer else twin
        return found

    def as_slice(self, index: int) -> Gap | None:
        """Where one side runs a line in slices, the sums over all of them can be compared."""
        line = _line(self._mine[index])
        if line not in self._sliced:
            mine, its = (lines.get(line, []) for lines in self._lines)
            self._sliced[line] = None
            if its and len(mine) != len(its):
                ours, theirs = (Fingerprint(*map(sum, zip(*p, strict=True))) for p in (mine, its))
                if ours.numel == theirs.numel:
                    self._sliced[line] = Gap(least_gap(ours, theirs), at_least=True)
        return self._sliced[line]

    @cached_property
    def _lines(self) -> list[dict[object, list[Fingerprint]]]:
        found: list[dict[object, list[Fingerprint]]] = [{}, {}]
        for lines, nodes in zip(found, (self._mine, self._its), strict=True):
            for node in nodes:
                if node.origin is not Origin.VIEW:
                    lines.setdefault(_line(node), []).append(node.fingerprint)
        return found

    def _measured(self, node: Node, index: int, *, twins: bool = False) -> Counterpart:
        return Counterpart(index, exact_gap(node, self._its[index], twins=twins))

    def _equal(self, node: Node) -> Counterpart | None:
        def likeness(index: int) -> tuple[bool, ...]:
            other = self._its[index]
            return other.bits == node.bits, other.dtype == node.dtype, other.op == node.op

        sums = node.fingerprint
        near = self._their_shelves.near(node) if sums.energy else []
        equal = [index for index in near if least_gap(sums, self._its[index].fingerprint) <= SAME]
        return self._measured(node, max(equal, key=likeness)) if equal else None

    def _nearest(self, node: Node, within: float) -> Counterpart | None:
        near = self._their_shelves.near(node)
        options = (self._measured(node, i) for i in near if self._its[i].output == node.output)
        best = min(
            (o for o in options if o.exact.aligned), key=lambda o: o.exact.size, default=None
        )
        if best is None or best.exact.size > min(within, RELATED):
            return None
        # A step that they do not take, such as x + 0.04 * x**3, is near a value that we have too.
        other = self._its[best.node]
        rivals = (self._mine[index] for index in self._our_shelves.near(other))
        gaps = (sampled_gap(rival, other, exact=True) for rival in rivals)
        nearest = min((gap for gap in gaps if gap is not None), default=math.inf)
        return best if nearest >= best.exact.size / 2 else None


def _line(node: Node) -> object:
    place = node.place
    where = public_module(place.module) or place.source
    return where, place.autograd_node, node.op, node.output
