"""The values that both sides have, at which their tapes can be cut."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from closecall.shrinking.program import cone, memory_order
from closecall.shrinking.twins import Index, Replayed, part_of


class Source(NamedTuple):
    """The reference's value that another value is, or is a slice of."""

    value: int
    # Axis and offset.
    part: tuple[int, int] | None = None


class Ends(NamedTuple):
    """The values that a script compares."""

    reference: int
    candidate: int
    # Axis and offset, if the candidate's stands for a slice of the reference's.
    part: tuple[int, int] | None = None

    def part_of(self, whole: Tensor, candidate: Mapping[int, Tensor]) -> Tensor:
        if self.part is None:
            return whole
        return whole.narrow(*self.part, candidate[self.candidate].shape[self.part[0]])


@dataclass(frozen=True)
class Joint:
    sides: list[Replayed]
    index: Index
    # For each side, the values that can become a shared input.
    sources: tuple[Mapping[int, Source], Mapping[int, Source]]
    agreeing: tuple[set[int], set[int]]

    def stops(self, side: int) -> Callable[[int], bool]:
        return self.sources[side].__contains__

    def for_ends(self, ends: Ends) -> "Joint":
        """A value of which only a slice agrees is no place to stop, unless that slice is read."""
        if ends.part is None:
            return self
        leaves = cone(self.sides[1].tape, ends.candidate, self.stops(1))[1]
        read = {self.sources[1][leaf].value for leaf in leaves if leaf in self.sources[1]}
        ours = {
            value: source
            for value, source in self.sources[0].items()
            if value != ends.reference and (source.value in read or value in self.agreeing[0])
        }
        return dataclasses.replace(self, sources=(ours, self.sources[1]))

    def stored_only(self) -> "Joint":
        first, second = (
            {value: source for value, source in sources.items() if value in side.start}
            for side, sources in zip(self.sides, self.sources, strict=True)
        )
        return dataclasses.replace(self, sources=(first, second))


def shared_values(sides: list[Replayed], tolerance: float) -> Joint:
    reference, candidate = sides
    index = Index(reference.values, tolerance)
    ours: dict[int, Source] = {}
    theirs: dict[int, Source] = {}
    agreeing = set[int](), set[int]()
    for value, tensor in candidate.values.items():
        twins = sorted(index.equal_to(tensor))
        agreeing[0].update(twins)
        agreeing[1].update([value] if twins else [])
        if not (candidate.can_be_input(value) or value in candidate.start):
            continue
        twins = [
            twin
            for twin in twins
            if reference.can_be_input(twin) or twin in reference.start
            if _same_layout(reference.values[twin], tensor)
        ]
        if twins:
            theirs[value] = ours.setdefault(twins[0], Source(twins[0]))
            for twin in twins:
                ours.setdefault(twin, theirs[value])
        elif value not in agreeing[1] and (made := candidate.tape.values[value].step) is not None:
            wholes = reference.made_by.get(candidate.tape.steps[made].op, ())
            for whole in filter(reference.can_be_input, wholes):
                if part := part_of(reference.values[whole], tensor, tolerance):
                    agreeing[1].add(value)
                    if ours.setdefault(whole, Source(whole)).value == whole:
                        theirs[value] = Source(whole, part)
                    break
    return Joint(sides, index, (ours, theirs), agreeing)


def _same_layout(first: Tensor, second: Tensor) -> bool:
    same_order = first.shape == second.shape and memory_order(first) == memory_order(second)
    return same_order or (first.is_contiguous() and second.is_contiguous())
