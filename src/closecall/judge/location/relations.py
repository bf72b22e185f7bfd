"""How the candidate's first wrong value relates to the reference's. Only what holds is said."""

import itertools
import re
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from closecall.judge.location.extents import extent
from closecall.judge.weights import layout, values
from closecall.judge.weights.pair import Pair
from closecall.measure import sizes
from closecall.types.precision import EQUAL_IN_FLOAT64, FLOAT32
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.wording import size

# The tests that checkpoints are explained with, the most particular first.
_TESTS = (layout.permuted, values.scaled, values.clamped)
# Below this, float32 has too few digits of a difference to fit anything to it.
_VISIBLE_IN_FLOAT32 = 1e-6
# Elements count as differing from this share of the largest gap. Rounded constants stay below it.
_CONTRAST = 1e-5
# With fewer elements, some pattern would fit by chance.
_FEWEST = 8
_SHIFTS = (1, -1, 2, -2)
# A stored table and a computed one differ by up to this much in every element.
_ROUNDED = 2 * FLOAT32.roundoff
# Where some element differs by this many times as much, those others are no part of the fault.
_FAR_ABOVE = 100


class Known(IntEnum):
    """How much the cause already says. What that implies is left out of a relation."""

    NOTHING = 0
    # Such as that a hand-written backward is wrong. The size of the difference adds nothing.
    KIND = 1
    # The ops that only one side runs. A factor for each row is what any missing norm leaves.
    OPS = 2
    # The very change, such as a setting. Only where the values differ is news.
    CHANGE = 3


def relation(reference: Tensor, candidate: Tensor, known: Known = Known.NOTHING) -> str | None:
    """It continues "the candidate's value ...". The shapes are equal. None if there is no news."""
    if reference.is_complex() != candidate.is_complex():
        return None
    reference, candidate = (sizes.wide(tensor).cpu() for tensor in (reference, candidate))
    if not (differs := _differs(reference, candidate)).any():
        return None
    if known is Known.CHANGE and (reference.numel() == 1 or not candidate.any()):
        return None
    if reference.numel() == 1:
        expected, got = reference.item(), candidate.item()
        factor = f", {got / expected:.6g} times as much" if expected and np.isfinite(got) else ""
        return f"is {got:.7g} where the reference has {expected:.7g}{factor}"
    if not candidate.any():
        return "is all zeros"
    candidate = candidate.where(differs, reference)
    apart = sizes.relative(sizes.distance(reference, candidate), reference)
    where = extent(differs)
    where = where and f"{where} of {list(differs.shape)}"
    if pattern := _wrong_kind(reference[differs], candidate[differs]):
        return ", ".join(filter(None, (pattern, where)))
    fits = known is not Known.CHANGE and apart > _VISIBLE_IN_FLOAT32
    if fits and (pattern := _pattern(reference, candidate, differs, where, known)):
        return f"is the reference's, {pattern}"
    if known:
        return where and f"differs {where}"
    amount = f" by {size(apart)}" if apart < np.inf else ""
    return f"differs{amount}" + (f", {where}" if where else "")


def _differs(reference: Tensor, candidate: Tensor) -> Tensor:
    """In place where it can be, as the values may be the largest that fit."""
    masks = (reference <= -sizes.SENTINEL) & (candidate <= -sizes.SENTINEL)
    gap = sizes.distance(reference, candidate).masked_fill_(masks, 0)
    largest = float(gap.where(gap < sizes.SENTINEL, 0).max())
    magnitudes = reference.abs()
    usual = float(magnitudes.where(magnitudes < sizes.SENTINEL, 0).mean())
    magnitudes.nan_to_num_(0.0, 0.0, 0.0)
    has_outlier = (gap > (magnitudes + usual).mul_(_FAR_ABOVE * _ROUNDED)).any()
    share = EQUAL_IN_FLOAT64 + (_ROUNDED if has_outlier else 0.0)
    floor = magnitudes.mul_(share).add_(EQUAL_IN_FLOAT64 * usual)
    return gap > floor.clamp_(min=_CONTRAST * largest)


def _wrong_kind(expected: Tensor, got: Tensor) -> str | None:
    """From the elements that differ."""
    if not got.any():
        return "is zero where the reference's is not"
    if got.isnan().all():
        return "is NaN where the reference's is not"
    for masked, other, role in ((expected, got, REFERENCE), (got, expected, CANDIDATE)):
        if (masked <= -sizes.SENTINEL).all() and (other > -sizes.SENTINEL).all():
            return f"differs where only the {ROLES[role]} masks"
    return "is not zero where the reference's is" if not expected.any() else None


def _pattern(
    reference: Tensor, candidate: Tensor, differs: Tensor, where: str | None, known: Known
) -> str | None:
    """In float32, in which values that are equal but for float64's noise have the same bits."""
    old, new = reference.float(), candidate.float()
    if old.abs().equal(new.abs()):
        return "with the other sign" + (
            f" {where}" if where else "" if differs.all() else " in places"
        )
    if old.numel() >= _FEWEST:
        # A repeat along one axis may be seen through a view that splits that axis.
        merged = ((old.flatten(n, n + 1), new.flatten(n, n + 1)) for n in range(old.ndim - 1))
        tilings = (_tiled(*both) for both in itertools.chain([(old, new)], merged))
        if moved := next(filter(None, tilings), None) or _shifted(old, new):
            return moved
    pair = Pair(old, new)
    with np.errstate(all="ignore"):
        for test in _TESTS if known is Known.OPS else (*_TESTS, values.scaled_by_slice):
            if change := test(pair):
                # The tests' own words for a place suit weights, which have rows and columns.
                text = re.sub(r" in [\d,]+ of [\d,]+ elements.*", "", str(change))
                return f"{text}, {where}" if where else f"{text} (shape {list(old.shape)})"
    return _offset_by_slice(reference, candidate) if differs.sum() >= _FEWEST else None


def _tiled(old: Tensor, new: Tensor) -> str | None:
    """`repeat` for `repeat_interleave`, or the other way round."""
    for axis, length in enumerate(old.shape):
        for copies in (n for n in range(2, length // 2 + 1) if length % n == 0):
            for first, second, words in (
                (old, new, "tiled (0 1 0 1) where the reference repeats each in place (0 0 1 1)"),
                (new, old, "repeated in place (0 0 1 1) where the reference tiles (0 1 0 1)"),
            ):
                in_place = first.unflatten(axis, (-1, copies))
                one = in_place.narrow(axis + 1, 0, 1)
                if in_place.equal(one.expand_as(in_place)):
                    tiles = second.unflatten(axis, (copies, -1))
                    if tiles.equal(one.transpose(axis, axis + 1).expand_as(tiles)):
                        return f"with axis {axis} of {list(old.shape)} {words}"
    return None


def _shifted(old: Tensor, new: Tensor) -> str | None:
    for axis, length in enumerate(old.shape):
        for shift in (shift for shift in _SHIFTS if 2 * abs(shift) < length):
            kept = length - abs(shift)
            moved = old.narrow(axis, max(-shift, 0), kept)
            if moved.std() > 0 and moved.equal(new.narrow(axis, max(shift, 0), kept)):
                way = "later" if shift > 0 else "earlier"
                return f"moved {abs(shift)} {way} along axis {axis} of {list(old.shape)}"
    return None


def _offset_by_slice(reference: Tensor, candidate: Tensor) -> str | None:
    """As a bias leaves it, if that is left out or added twice."""
    gap = candidate - reference
    noise = _CONTRAST * gap.abs().max()
    for axis, length in enumerate(gap.shape):
        rows = gap.movedim(axis, 0).reshape(length, -1)
        if length > 1 and rows.shape[1] > 2 and (torch.abs(rows - rows[:, :1]) <= noise).all():
            return f"plus one offset for each index of axis {axis} of {list(gap.shape)}"
    return None
