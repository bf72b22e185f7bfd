"""How two values of other shapes relate: a padded one and a bare one, or a whole and a chunk."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.elements import nearest
from closecall.judge.location.extents import box_text, extent
from closecall.judge.location.relations import Known
from closecall.judge.weights import layout
from closecall.measure import sizes
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES

# A block's largest element can occur several times in the whole, as repeated tokens do.
_POSITIONS_TRIED = 64

Box = tuple[slice, ...]


class _Part(NamedTuple):
    """Where one side's operand lies within the other side's, which is larger."""

    name: str
    larger: int
    box: Box
    shape: tuple[int, ...]

    @property
    def is_at_start(self) -> bool:
        return not any(part.start for part in self.box)

    def is_shifted_against(self, other: "_Part") -> bool:
        """Axes correspond from the last, as in broadcasting."""
        axes = zip(
            self.box[::-1], other.box[::-1], self.shape[::-1], other.shape[::-1], strict=False
        )
        return any(a.start != b.start and length == its for a, b, length, its in axes)


def lining_up(
    names: Sequence[str], operands: Sequence[tuple[Tensor, Tensor]], *, mixes: bool
) -> str | None:
    """For one op on operands of other sizes, none of which is wrong in itself.

    `mixes` says whether an element of the op's result can depend on other positions.
    """
    parts = []
    for name, pair in zip(names, operands, strict=True):
        larger = int(pair[CANDIDATE].numel() > pair[REFERENCE].numel())
        whole, part = pair[larger], pair[1 - larger]
        if whole.numel() > part.numel() and part.any() and (box := _box_of(part, whole)):
            parts.append(_Part(name, larger, box, tuple(whole.shape)))
    # One query against many keys is a chunk, and it is the keys that may be padded.
    surplus = _surplus(names, operands) if mixes else None
    if not parts or (surplus and parts[0].larger == REFERENCE):
        return surplus
    first = parts[0]
    big, small = ROLES[first.larger], ROLES[1 - first.larger]
    held = f"the {small}'s {first.name} is {box_text(first.box, first.shape)} of the {big}'s"
    for other in parts[1:]:
        shifted = (
            other.is_at_start != first.is_at_start if mixes else other.is_shifted_against(first)
        )
        if other.larger == first.larger and shifted:
            return (
                f"the operands are lined up otherwise: {held}, "
                f"but its {other.name} is {box_text(other.box, other.shape)}"
            )
    if not mixes:
        return None
    return (
        f"{held}, which is {list(first.shape)}; the results differ even for that part, "
        f"so this op mixes in the positions that only the {big} has"
    )


def _surplus(names: Sequence[str], operands: Sequence[tuple[Tensor, Tensor]]) -> str | None:
    """An operand of the candidate's that holds some of the reference's elements, and others."""
    for name, (reference, candidate) in zip(names, operands, strict=True):
        if reference.shape != candidate.shape and reference.numel() and candidate.numel():
            where = extent(_missing_from(candidate, reference)) or ""
            if where.startswith("only at"):
                return (
                    f"the candidate's {name} holds values that the reference's lacks, "
                    f"{where} of {list(candidate.shape)}, and this op mixes them in"
                )
    return None


def unshared(reference: Tensor, candidate: Tensor, known: Known = Known.NOTHING) -> str | None:
    """It continues "the candidate's value ...": which elements of the smaller the larger lacks."""
    shapes = (
        f"has the shape {list(candidate.shape)} where the reference has {list(reference.shape)}"
    )
    both = reference, candidate
    if any(values.is_complex() or not values.numel() for values in both):
        return shapes
    if change := layout.other_shape(reference.float(), candidate.float()):
        return f"is the reference's, {change}"
    smaller = int(candidate.numel() < reference.numel())
    where = extent(_missing_from(both[smaller], both[1 - smaller]))
    if where:
        return f"{shapes}; the smaller one's elements differ {where}"
    return None if known else shapes


def _missing_from(own: Tensor, other: Tensor) -> Tensor:
    """A mask of the elements of `own` that `other` has nowhere."""
    own, other = (sizes.finite(sizes.wide(values)).cpu() for values in (own, other))
    pool = other.flatten().sort().values
    return (pool[nearest(pool, own.contiguous())] - own).abs() > _tolerance(own)


def _box_of(part: Tensor, whole: Tensor) -> Box | None:
    """Where in `whole` the block `part` lies, if it does."""
    if part.ndim != whole.ndim or not part.numel() or part.is_complex() or whole.is_complex():
        return None
    part, whole = (sizes.finite(sizes.wide(values)).cpu() for values in (part, whole))
    tolerance = _tolerance(part)
    largest = torch.unravel_index(part.abs().argmax(), part.shape)
    for position in ((whole - part[largest]).abs() <= tolerance[largest]).nonzero()[
        :_POSITIONS_TRIED
    ]:
        starts = [int(at - inside) for at, inside in zip(position, largest, strict=True)]
        box = tuple(slice(s, s + length) for s, length in zip(starts, part.shape, strict=True))
        fits = min(starts, default=0) >= 0 and whole[box].shape == part.shape
        if fits and ((whole[box] - part).abs() <= tolerance).all():
            return box
    return None


def _tolerance(values: Tensor) -> Tensor:
    ordinary = values.where(values.abs() < sizes.SENTINEL, 0)
    return EQUAL_IN_FLOAT64 * (ordinary.abs().mean() + values.abs())
