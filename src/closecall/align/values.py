"""Aligning two runs by value: which of one side's intermediates does the other side have too?"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from closecall.types.graph import Fingerprint, Node, Origin
from closecall.types.precision import FLOAT32, FLOAT64

# Summing a fingerprint, and the float64 work before it, cost up to this much.
_EXACT_SLACK = 200 * FLOAT64.roundoff
# A value whose real error is this many roundoffs is ill-conditioned; more says nothing new.
_MOST_GROWTH = 100
# Random errors add up to a few times the root of a fingerprint's energy.
_SIGMAS = 4
# With more room than this, the sums of any two normalised tensors agree, and prove nothing alone.
_SUMS_SUFFICE = 1e-4
# Only the values nearest in magnitude are tried, which keeps matching linear in a run's length.
_PARTNERS_TRIED = 16
# For a value with no equal, this many are tried on each side of the nearest in magnitude.
_NEIGHBOURS = 3
# A value this far below its own rounding error is zero in theory.
VANISHING = 1e4


def vanishes(node: Node) -> bool:
    return node.relative_error > VANISHING and node.error < float("inf")


def ancestors(nodes: list[Node], starts: Sequence[int]) -> set[int]:
    """`starts` and everything that they are computed from."""
    found, pending = set(starts), list(starts)
    while pending:
        for parent in nodes[pending.pop()].parents:
            if parent not in found:
                found.add(parent)
                pending.append(parent)
    return found


class _Value(NamedTuple):
    """One node, or all the nodes of one line of code: the slices that make up a whole."""

    fingerprint: Fingerprint
    members: tuple[int, ...]
    # The relative uncertainty that the value inherits, and how much its conditioning adds.
    slack: float
    growth: float
    node: Node


class Graph:
    """One run's values, sorted for look-up, each with the tolerance that it is matched to."""

    def __init__(
        self,
        nodes: list[Node],
        roundoff: float,
        loose: frozenset[int] = frozenset(),
        loose_scalars: frozenset[float] = frozenset(),
        least_slack: float = _EXACT_SLACK,
    ) -> None:
        """`loose` has the `Node.bits` of stored tensors that are known only to their last place.

        `least_slack` is the relative tolerance of every value. The default suits float64.
        """
        self.nodes, self.roundoff = nodes, roundoff
        self.singles: list[_Value] = []
        for index, node in enumerate(nodes):
            slack = max(
                (self.singles[parent].slack for parent in node.parents), default=least_slack
            )
            # A mask of zeros and minus infinity has no last place to be unsure of.
            rounded = node.origin.stored and node.bits in loose and node.fingerprint.energy
            if node.origin is Origin.UNSHADOWED or rounded:
                slack = max(slack, 2 * node.roundoff, 4 * FLOAT32.roundoff)
            elif loose_scalars and any(value in loose_scalars for _, value in node.settings):
                slack = max(slack, 4 * FLOAT32.roundoff)
            growth = min(max(1.0, node.relative_error / roundoff), _MOST_GROWTH)
            self.singles.append(_Value(node.fingerprint, (index,), slack, growth, node))
        self.values = self.singles + list(self._wholes())
        self.most_slack = max((value.slack for value in self.values), default=0.0)
        # By their number of elements, and then by magnitude.
        self.shelves: dict[int, list[_Value]] = {}
        for value in sorted(self.values, key=_magnitude):
            if value.fingerprint.numel:
                self.shelves.setdefault(value.fingerprint.numel, []).append(value)
        self.magnitudes = {n: list(map(_magnitude, shelf)) for n, shelf in self.shelves.items()}

    def near(self, node: Node) -> list[int]:
        """The float nodes of its size that are nearest in magnitude, leaving out views."""

        def made(values: Iterable[_Value]) -> list[int]:
            singles = (v for v in values if len(v.members) == 1 and v.node.roundoff)
            wanted = (v.members[0] for v in singles if v.node.origin is not Origin.VIEW)
            return list(itertools.islice(wanted, _NEIGHBOURS))

        numel, _, magnitude, _, _ = node.fingerprint
        shelf = self.shelves.get(numel, [])
        middle = bisect.bisect_left(self.magnitudes.get(numel, []), magnitude)
        below, above = range(middle - 1, -1, -1), range(middle, len(shelf))
        return made(map(shelf.__getitem__, below)) + made(map(shelf.__getitem__, above))

    def _wholes(self) -> Iterator[_Value]:
        lines: dict[object, list[_Value]] = {}
        for node, value in zip(self.nodes, self.singles, strict=True):
            if not node.origin.stored:
                lines.setdefault((node.place, node.op, node.output), []).append(value)
        for parts in lines.values():
            if len(parts) > 1:
                yield _Value(
                    Fingerprint.of_parts(part.fingerprint for part in parts),
                    tuple(part.members[0] for part in parts),
                    max(part.slack for part in parts),
                    max(part.growth for part in parts),
                    parts[0].node,
                )


def _magnitude(value: _Value) -> float:
    return value.fingerprint.magnitude


def _agree(own: _Value, other: _Value) -> bool:
    a, b = own.fingerprint, other.fingerprint
    if (a.numel, a.extremes) != (b.numel, b.extremes):
        return False
    tolerance = max(own.slack, other.slack) * max(own.growth, other.growth)
    if tolerance > _SUMS_SUFFICE and not _confirmed(own, other, tolerance):
        return False
    scatter = _SIGMAS * a.energy**0.5
    return bool(
        abs(a.total - b.total) <= tolerance * (scatter + abs(a.total))
        and abs(a.magnitude - b.magnitude) <= tolerance * (scatter + a.magnitude)
        and abs(a.energy - b.energy) <= tolerance * _SIGMAS * a.energy
    )


def _confirmed(own: _Value, other: _Value, tolerance: float) -> bool:
    a, b = own.node, other.node
    if len(own.members) == len(other.members) == 1 and (a.shape, a.strides) == (
        b.shape,
        b.strides,
    ):
        return abs(a.ordering - b.ordering) <= _SIGMAS * tolerance * a.scale
    return (a.op, a.place.module) == (b.op, b.place.module)


class Matching:
    """For each node of one side, the nodes of the other side that hold the same value.

    Values are compared by their sums, so the same elements in another order match too.
    """

    def __init__(self, own: Graph, other: Graph) -> None:
        self.own, self.other = own, other
        self.partners: dict[int, tuple[int, ...]] = {}
        # Nodes that match only together with the other slices of their line.
        self.sliced: set[int] = set()
        for value in own.values:
            if found := self._best(value):
                for member in value.members:
                    if member not in self.partners:
                        self.partners[member] = found.members
                        if len(value.members) > 1 or len(found.members) > 1:
                            self.sliced.add(member)

    def same_value(self, own: int, other: int) -> bool:
        return _agree(self.own.singles[own], self.other.singles[other]) or (
            own in self.sliced and other in self.partners[own]
        )

    def exactly_equal(self, own: int, other: int) -> bool:
        """Not as slices of a whole, and with no room for loose constants."""
        both = self.own.singles[own], self.other.singles[other]
        return _agree(*(value._replace(slack=_EXACT_SLACK) for value in both))

    def equal_to(self, index: int) -> list[int]:
        """The other side's nodes with this one's value. Of a line's slices, only the first."""
        return [value.members[0] for value in self._agreeing(self.own.singles[index])]

    def holders(self, index: int) -> list[Node]:
        """The nodes of `equal_to` themselves."""
        return [self.other.nodes[other] for other in self.equal_to(index)]

    def _agreeing(self, value: _Value) -> list[_Value]:
        numel, _, magnitude, energy, _ = value.fingerprint
        if numel not in self.other.shelves:
            return []
        magnitudes = self.other.magnitudes[numel]
        reach = max(value.slack, self.other.most_slack) * _MOST_GROWTH
        reach *= _SIGMAS * energy**0.5 + magnitude
        middle = bisect.bisect_left(magnitudes, magnitude)
        start = max(middle - _PARTNERS_TRIED, bisect.bisect_left(magnitudes, magnitude - reach))
        stop = min(middle + _PARTNERS_TRIED, bisect.bisect_right(magnitudes, magnitude + reach))
        return [other for other in self.other.shelves[numel][start:stop] if _agree(value, other)]

    def _best(self, value: _Value) -> _Value | None:
        matches = self._agreeing(value)
        if len(matches) < 2:
            return matches[0] if matches else None
        node = value.node

        def likeness(other: _Value) -> tuple[bool, ...]:
            held = other.node
            same_place = held.place.module == node.place.module
            return held.bits == node.bits, held.dtype == node.dtype, held.op == node.op, same_place

        return max(matches, key=likeness)
