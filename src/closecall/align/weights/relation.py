"""The one test of whether two stored tensors hold the same values."""

from collections.abc import Iterable
from enum import Enum, auto

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import blocks_of, same_bits
from closecall.types.precision import FLOAT32, precision_of

# The same table from two spellings of its formula differs by a few last places.
_LAST_PLACES = 8


class Relation(Enum):
    EQUAL = auto()
    # One side holds the other's values rounded. The shadow starts from the finer ones.
    REFERENCE_ROUNDED = auto()
    CANDIDATE_ROUNDED = auto()
    DIFFERS = auto()


def relate(reference: Tensor, candidate: Tensor, *, detours: bool = True) -> Relation:
    """Whether two stored tensors are equal, one is a rounding of the other, or they differ.

    With `detours`, the candidate may have been saved in a narrower type than it now has.
    Its loss then shows as its error. The reference gets no such credit, since nothing judges its
    error: ones, or weights that came as bfloat16, are the rounding of any small change to them.
    """
    if reference.shape != candidate.shape:
        return Relation.DIFFERS
    candidate = candidate.to(reference.device)
    if same_bits(reference, candidate) or _equal_as(reference, candidate, reference.dtype):
        return Relation.EQUAL
    if not (reference.is_floating_point() and candidate.is_floating_point()):
        return Relation.DIFFERS
    narrower = (torch.float32, torch.float16, torch.bfloat16) if detours else ()
    if any(_equal_as(reference, candidate, dtype) for dtype in (candidate.dtype, *narrower)):
        return Relation.CANDIDATE_ROUNDED
    if _equal_as(candidate, reference, reference.dtype):
        return Relation.REFERENCE_ROUNDED
    units = precision_of(reference.dtype).roundoff, precision_of(candidate.dtype).roundoff
    if reference.dtype != candidate.dtype:
        # Two casts of one original that neither side still has; float16 runs out of range first.
        share = sum(units)
        floor = max(
            torch.finfo(t.dtype).tiny * precision_of(t.dtype).roundoff
            for t in (reference, candidate)
        )
    elif units[0] <= FLOAT32.roundoff:
        share, floor = _LAST_PLACES * units[0], 0.0
    else:
        return Relation.DIFFERS
    for first, second in blocks_of(reference, candidate):
        allowed = sizes.finite(share * sizes.wide(first).abs() + floor)
        if not (sizes.distance(first, second) <= allowed).all():
            return Relation.DIFFERS
    return Relation.REFERENCE_ROUNDED if units[0] > units[1] else Relation.CANDIDATE_ROUNDED


def _equal_as(first: Tensor, second: Tensor, cast: torch.dtype) -> bool:
    """Whether `first`, after that cast, holds the numbers of `second`."""
    pairs = ((block.to(cast), other) for block, other in blocks_of(first, second))
    return all(same_bits(*pair) or not sizes.distance(*pair).any() for pair in pairs)


def same_values(reference: Tensor, candidate: Tensor) -> bool:
    """Up to a cast."""
    return relate(reference, candidate, detours=False) is not Relation.DIFFERS


def is_constant(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    first, last = (tensor[(end,) * tensor.ndim] for end in (0, -1))
    if sizes.distance(first, last).any():
        return False
    return not any(sizes.distance(block, first).any() for (block,) in blocks_of(tensor))


def combined(relations: Iterable[Relation]) -> Relation:
    """The relation of a whole, from those of its parts."""
    return max(relations, key=lambda relation: relation.value)
