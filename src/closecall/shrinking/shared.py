"""The values that both sides have. A script can start from them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from closecall.align.alignment import Alignment
from closecall.align.values import Graph
from closecall.shrinking import assertion
from closecall.shrinking.program import cone, memory_order
from closecall.shrinking.replays import Replay, cut_axis
from closecall.types.precision import FLOAT64, is_float
from closecall.types.roles import CANDIDATE, REFERENCE


class Source(NamedTuple):
    """The reference's value that another value is, or is a slice of."""

    value: int
    # Axis and offset.
    part: tuple[int, int] | None = None


class Ends(NamedTuple):
    """A value of each side, such as the two that a script compares."""

    reference: int
    candidate: int
    # Axis and offset, if the candidate's stands for a slice of the reference's.
    part: tuple[int, int] | None = None

    def part_of(self, whole: Tensor, candidate: Mapping[int, Tensor]) -> Tensor:
        if self.part is None:
            return whole
        return whole.narrow(*self.part, candidate[self.candidate].shape[self.part[0]])


@dataclass(frozen=True)
class AlignedReplays:
    """The alignment matches values by their sums. A script needs them equal element by element."""

    sides: list[Replay]
    tolerance: float

    @cached_property
    def alignment(self) -> Alignment:
        reference, candidate = self.sides
        return Alignment(
            Graph(reference.nodes, FLOAT64.roundoff, least_slack=self.tolerance),
            Graph(candidate.nodes, FLOAT64.roundoff, least_slack=self.tolerance),
            [(reference.positions[reference.end], candidate.positions[candidate.end])],
        )

    def gap(self, ends: Ends) -> float:
        reference, candidate = (side.values for side in self.sides)
        expected = ends.part_of(reference[ends.reference], candidate)
        actual = candidate[ends.candidate]
        if expected.numel() == actual.numel():
            actual = actual.reshape(expected.shape)
        return assertion.gap(expected, actual)

    def equal_to(self, side: int, value: int) -> list[int]:
        """The other side's values that equal this one, whatever their shapes."""
        own, other = self.sides[side], self.sides[1 - side]
        found = self.alignment.by_value(side).equal_to(own.positions[value])
        return [
            match
            for match in sorted({other.order[position] for position in found})
            if is_float(own.values[value]) == is_float(other.values[match])
            if self.agree(Ends(match, value) if side == CANDIDATE else Ends(value, match))
        ]

    def wholes(self, value: int) -> Iterator[tuple[int, int]]:
        """The reference's values that one of the candidate's may be a slice of, with the axis."""
        reference, candidate = self.sides
        for position in self.alignment.wholes(candidate.positions[value]):
            whole = reference.order[position]
            if (axis := cut_axis(reference.values[whole], candidate.values[value])) is not None:
                yield whole, axis

    def fits(self, ends: Ends) -> bool:
        """Whether the slice lies inside the whole."""
        axis, offset = ends.part or (0, 0)
        reference, candidate = (side.values for side in self.sides)
        whole, part = reference[ends.reference], candidate[ends.candidate]
        return offset + part.shape[axis] <= whole.shape[axis]

    def agree(self, ends: Ends) -> bool:
        return (ends.part is None or self.fits(ends)) and self.gap(ends) <= self.tolerance

    def slices(self, values: Iterable[int]) -> Iterator[Ends]:
        """Those that are chunks of a value of the reference. Each starts where another ended."""
        offsets: dict[tuple[int, int], set[int]] = {}
        for value in values:
            guesses = (
                Ends(whole, value, (axis, offset))
                for whole, axis in self.wholes(value)
                for offset in sorted(offsets.get((whole, axis), {0}), reverse=True)
            )
            if (ends := next(filter(self.agree, guesses), None)) and ends.part:
                axis, offset = ends.part
                length = self.sides[CANDIDATE].values[value].shape[axis]
                offsets.setdefault((ends.reference, axis), {0}).add(offset + length)
                yield ends


@dataclass(frozen=True)
class SharedValues:
    aligned: AlignedReplays
    # For each side, the values that can become a shared input.
    sources: tuple[Mapping[int, Source], Mapping[int, Source]]
    # For each side, the values that the other side has too.
    agreeing: tuple[set[int], set[int]]

    @property
    def sides(self) -> list[Replay]:
        return self.aligned.sides

    def stops(self, side: int) -> Callable[[int], bool]:
        return self.sources[side].__contains__

    def for_ends(self, ends: Ends) -> "SharedValues":
        """A value of which only a slice agrees is no place to stop, unless that slice is read."""
        if ends.part is None:
            return self
        reference, candidate = self.sources
        leaves = cone(self.sides[CANDIDATE].tape, ends.candidate, self.stops(CANDIDATE))[1]
        usable = {candidate[leaf].value for leaf in leaves if leaf in candidate}
        kept = {
            value: source
            for value, source in reference.items()
            if value != ends.reference
            and (source.value in usable or value in self.agreeing[REFERENCE])
        }
        return dataclasses.replace(self, sources=(kept, candidate))

    def stored_only(self) -> "SharedValues":
        reference, candidate = (
            {value: source for value, source in sources.items() if value in side.start}
            for side, sources in zip(self.sides, self.sources, strict=True)
        )
        return dataclasses.replace(self, sources=(reference, candidate))


def shared_values(sides: list[Replay], tolerance: float) -> SharedValues:
    aligned = AlignedReplays(sides, tolerance)
    sources: tuple[dict[int, Source], dict[int, Source]] = {}, {}
    agreeing = set[int](), set[int]()
    # Both ways, because the alignment lists only some of a value's equals if it has many.
    for side in (CANDIDATE, REFERENCE):
        own, other = sides[side], sides[1 - side]
        for value, tensor in own.values.items():
            matches = aligned.equal_to(side, value)
            agreeing[side].update([value] if matches else [])
            usable = (m for m in matches if other.can_be_input(m))
            match = next((m for m in usable if _same_layout(other.values[m], tensor)), None)
            if match is None or not own.can_be_input(value):
                continue
            if side == CANDIDATE:
                sources[CANDIDATE][value] = sources[REFERENCE].setdefault(match, Source(match))
            elif match in sources[CANDIDATE]:
                sources[REFERENCE].setdefault(value, sources[CANDIDATE][match])
    unmatched = [value for value in sides[CANDIDATE].values if value not in agreeing[CANDIDATE]]
    for whole, chunk, part in aligned.slices(unmatched):
        if sides[REFERENCE].can_be_input(whole) and sides[CANDIDATE].can_be_input(chunk):
            agreeing[CANDIDATE].add(chunk)
            source = sources[REFERENCE].setdefault(whole, Source(whole))
            if sides[REFERENCE].values[source.value].shape == sides[REFERENCE].values[whole].shape:
                sources[CANDIDATE][chunk] = Source(source.value, part)
    return SharedValues(aligned, sources, agreeing)


def _same_layout(first: Tensor, second: Tensor) -> bool:
    same_order = first.shape == second.shape and memory_order(first) == memory_order(second)
    return same_order or (first.is_contiguous() and second.is_contiguous())
