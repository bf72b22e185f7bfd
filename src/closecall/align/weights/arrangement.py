"""How the tensors of one side are put together to give a tensor of the other."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.weights.relation import Relation
from closecall.measure import sizes
from closecall.types.roles import CANDIDATE, REFERENCE

Shape = tuple[int, ...]

# The orders of five axes, as in a 3-D convolution, number 120. Six would be 720.
_MOST_AXES = 5
# Beside a fault in one part of a split weight, the other parts' gaps are below this share of it.
_NEGLIGIBLE = 1e-3


class Group(NamedTuple):
    """Parts that are each cut into `turns` equal runs, and take turns to give one.

    One turn concatenates or stacks along the first axis. A turn per row concatenates columns, and
    a turn per head interleaves query, key and value.
    """

    parts: int
    turns: int = 1


class Layout(NamedTuple):
    """Lay the groups end to end, read that as `view`, permute by `order`, and reshape."""

    parts: tuple[Shape, ...]
    groups: tuple[Group, ...]
    view: Shape
    order: tuple[int, ...]
    shape: Shape

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    def spans(self) -> Iterator[tuple[slice, int]]:
        """For each group: which parts it has, and its turns."""
        stops = itertools.accumulate(group.parts for group in self.groups)
        for group, stop in zip(self.groups, stops, strict=True):
            yield slice(stop - group.parts, stop), group.turns


@dataclass(frozen=True)
class Arrangement:
    """Tensors of one side, in the form that the other side has them."""

    names: tuple[str, ...]
    # None for a tensor that is taken as it is.
    layout: Layout | None = None
    # For a padded tensor, the shape of the part that counts.
    cut: Shape | None = None

    def join(self, get: Callable[[str], Tensor]) -> Tensor:
        parts = [get(name) for name in self.names]
        if (layout := self.layout) is None:
            (joined,) = parts
            return joined if self.cut is None else joined[tuple(map(slice, self.cut))]
        parts = [(p.to_dense() if p.is_sparse else p).to(parts[0].device) for p in parts]
        if tuple(part.shape for part in parts) != layout.parts:
            # The call resized one, as a growing cache does, so the layout no longer applies.
            return parts[0] if len(parts) == 1 else torch.cat([p.reshape(-1) for p in parts])
        if len(parts) > 1:
            parts = [
                torch.cat([part.reshape(turns, -1) for part in parts[span]], 1).reshape(-1)
                for span, turns in layout.spans()
            ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        return joined.reshape(layout.view).permute(layout.order).reshape(layout.shape)

    def split(self, joined: Tensor) -> dict[str, Tensor]:
        """The inverse of `join`. Empty for a tensor that does not fit the layout."""
        if (layout := self.layout) is None:
            return {self.names[0]: joined}
        if joined.shape != layout.shape:
            return {}
        joined = joined.to_dense() if joined.is_sparse else joined
        permuted = joined.reshape([layout.view[axis] for axis in layout.order])
        rest, parts = permuted.permute(inverse(layout.order)).reshape(-1), list[Tensor]()
        for span, turns in layout.spans():
            runs = [math.prod(shape) // turns for shape in layout.parts[span]]
            group, rest = rest[: turns * sum(runs)], rest[turns * sum(runs) :]
            parts += group.reshape(turns, -1).split(runs, 1)
        return dict(zip(self.names, map(torch.reshape, parts, layout.parts), strict=True))

    def sharing_in(self, gap: Tensor) -> tuple[str, ...]:
        """The parts that have a share in a gap between the two sides."""
        least, parts = _NEGLIGIBLE * sizes.peak(gap), self.split(gap)
        return tuple(n for n in self.names if not (n in parts and (parts[n] < least).all()))


@dataclass(frozen=True)
class Match:
    sides: tuple[Arrangement, Arrangement]
    relation: Relation
    # Same name, but transposed or the like: another layout, or a bug. Only behaviour can tell.
    suspect: bool = False
    # False where only sums show that the values are the same. Such sides cannot be joined.
    layout_known: bool = True

    @property
    def name(self) -> str:
        return " + ".join(self.sides[REFERENCE].names)

    @property
    def settled(self) -> bool:
        return self.relation is not Relation.DIFFERS and not self.suspect

    @property
    def is_single(self) -> bool:
        return all(len(side.names) == 1 for side in self.sides)

    @property
    def is_plain(self) -> bool:
        """One tensor on each side, in one layout."""
        return self.layout_known and all(side.layout is None for side in self.sides)

    @property
    def is_doubtful_layout(self) -> bool:
        """Flattening or squeezing is safe. A transpose is not, nor [in, out] read as [out, in]."""
        if (layout := self.sides[CANDIDATE].layout) is None:
            return False
        old, new = ([n for n in shape if n > 1] for shape in (layout.shape, layout.parts[0]))
        return layout.is_permuted or (old != new and len(old) == len(new))


def as_they_are(reference: str, candidate: str) -> tuple[Arrangement, Arrangement]:
    return Arrangement((reference,)), Arrangement((candidate,))


def facing(side: int, own: Arrangement, other: Arrangement) -> tuple[Arrangement, Arrangement]:
    return (own, other) if side == REFERENCE else (other, own)


def regrouped(
    side: int,
    whole: tuple[str, Shape],
    order: tuple[int, ...],
    parts: Sequence[tuple[str, Shape]],
    groups: Sequence[Group],
) -> tuple[Arrangement, Arrangement]:
    """Both sides, where `side` has a whole that reads as the parts with its axes in that order."""
    (name, shape), (names, shapes) = whole, zip(*parts, strict=True)
    if shapes == (shape,) and order == tuple(range(len(order))):
        return facing(side, Arrangement((name,)), Arrangement(names))
    if len(parts) == 1 and side != REFERENCE:
        # Reports use the reference's shape wherever it has a single tensor.
        layout = Layout((shape,), (Group(1),), shape, order, shapes[0])
        return Arrangement(names), Arrangement((name,), layout)
    layout = Layout(shapes, tuple(groups), tuple(shape[a] for a in order), inverse(order), shape)
    return facing(side, Arrangement((name,)), Arrangement(names, layout))


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def axis_orders(shape: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Each order of the axes that reads the elements in another sequence. The present one first."""
    moving = [axis for axis, length in enumerate(shape) if length > 1]
    for moved in itertools.permutations(moving) if len(moving) <= _MOST_AXES else (moving,):
        places = dict(zip(moving, moved, strict=True))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))
