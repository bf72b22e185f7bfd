"""Damage to the values of a tensor that stay in their places."""

import math

import numpy as np
import torch

from closecall.judge.weights.blocks import Array, bits, equal_values, pieces
from closecall.judge.weights.explanation import Explanation, axis_name
from closecall.judge.weights.pair import Pair
from closecall.judge.weights.places import where
from closecall.types.bits import same_bits
from closecall.types.precision import EQUAL_IN_FLOAT64, FLOAT32
from closecall.types.wording import count, dtype_name

# A fit needs more elements than it has parameters, or anything would match.
_ELEMENTS_PER_PARAMETER = 3
# A fitted value may be off by the rounding of its inputs, its factor and its result.
_FIT_ROUNDOFFS = 4
# A fit must leave only a small part of the squared difference, or it merely followed noise.
_UNEXPLAINED_SHARE = 0.1
# Eight-bit quantisation leaves at most this many values.
_GRID_LEVELS = 256


def _changed(old: Array, new: Array) -> Array:
    return ~equal_values(old, new)


def share(pair: Pair) -> str:
    """A phrase such as ' in 4 of 96 elements in rows 1', or '' if all elements changed."""
    if pair.changed == pair.numel:
        return ""
    return f" in {pair.changed:,} of {pair.numel:,} elements {where(pair, _changed)}".rstrip()


def reinterpreted(pair: Pair) -> Explanation | None:
    old, new = pair.reference, pair.candidate
    if old.element_size() != new.element_size():
        return None
    if old.dtype != new.dtype:
        kind = f"{dtype_name(old.dtype)} bits read as {dtype_name(new.dtype)}"
        advice = "Convert with .to(dtype), not .view(dtype), and check the dtype in the file."
        return Explanation(kind, advice=advice) if same_bits(bits(old), bits(new)) else None
    swapped = all(
        np.array_equal(bits(one).cpu().numpy().byteswap(), bits(other).cpu().numpy())
        for one, other in zip(pieces(old), pieces(new), strict=True)
    )
    return Explanation("read in the wrong byte order") if swapped else None


def filled(pair: Pair) -> Explanation | None:
    """Every element holds one value."""
    if pair.nans and pair.nans == pair.numel:
        return Explanation("turned to NaN")
    if pair.finite < pair.numel or pair.after.low != pair.after.high:
        return None
    if pair.after.high == 0:
        return Explanation(
            "zeroed", advice="Check that the loader or the copy writes those tensors."
        )
    if pair.numel == 1:
        return None
    was = f", from {pair.before.low:.9g}" if pair.before.low == pair.before.high else ""
    return Explanation("filled with a constant", f", {pair.after.high:.9g}{was}")


def not_finite(pair: Pair) -> Explanation | None:
    if pair.nans or pair.infinities:
        kind = "turned to NaN" if pair.nans else "turned to infinity"
        if (broken := pair.nans + pair.infinities) == pair.changed:
            return Explanation(kind, share(pair))
        others = count(pair.changed - broken, "other")
        return Explanation(kind, f" in {broken:,} of {pair.numel:,} elements; {others} changed too")
    if pair.made_finite:
        return Explanation(
            "finite where the reference is NaN or infinite", f"; differs{share(pair)}"
        )
    return None


def partly_zeroed(pair: Pair) -> Explanation | None:
    if not pair.changed or pair.zeroed != pair.changed:
        return None
    lost, kept = 0.0, math.inf
    for old, new in pair.blocks():
        lost = max(lost, np.abs(old[new == 0]).max(initial=0))
        kept = min(kept, np.abs(old[new != 0]).min(initial=math.inf))
    pruned = f": the smallest, up to {lost:.3g}, as pruning does" if lost <= kept else ""
    return Explanation("partly zeroed", f",{share(pair)}{pruned}")


def _residual(pair: Pair, fitted: Array, new: Array, reach: Array | float = 0.0) -> float:
    """The squared error of a fit, or infinity if some element is beyond its rounding."""
    floor = torch.finfo(pair.dtype).tiny if pair.roundoff else 0.0
    # The fit is computed in float64, whose own rounding remains for integers and doubles.
    tolerance = max(_FIT_ROUNDOFFS * pair.roundoff, EQUAL_IN_FLOAT64)
    slack = tolerance * (np.abs(new) + reach + floor)
    error = np.where(np.isfinite(new), fitted - new, 0.0)
    return math.inf if (np.abs(error) > slack).any() else float((error * error).sum())


def _fits(pair: Pair, factor: float, shift: float) -> bool:
    left = 0.0
    for old, new in pair.blocks():
        left += _residual(pair, factor * old + shift, new, 2 * abs(shift))
        if not left < _UNEXPLAINED_SHARE * pair.gap.energy:
            return False
    return True


def _number(value: float, pair: Pair, near: float) -> str:
    """`value` with as many digits as the dtype supports, and enough to tell it from `near`."""
    digits = 3 if pair.roundoff > FLOAT32.roundoff else 6
    while float(f"{value:.{digits}g}") == near and value != near:
        digits += 1
    return f"{value:.{digits}g}"


def scaled(pair: Pair) -> Explanation | None:
    if pair.finite < _ELEMENTS_PER_PARAMETER or not pair.before.energy:
        return None
    factor = pair.product / pair.before.energy
    if _fits(pair, factor, 0.0):
        return Explanation("scaled", f" by {_number(factor, pair, 1.0)}")
    shift = pair.gap.total / pair.finite
    if _fits(pair, 1.0, shift):
        return Explanation("shifted", f" by {_number(shift, pair, 0.0)}")
    if pair.finite < 2 * _ELEMENTS_PER_PARAMETER or not pair.spread(pair.before):
        return None
    factor = pair.covariance / pair.spread(pair.before)
    shift = (pair.after.total - factor * pair.before.total) / pair.finite
    if _fits(pair, factor, shift):
        sizes = f": times {_number(factor, pair, 1.0)}, plus {_number(shift, pair, 0.0)}"
        return Explanation("scaled and shifted", sizes)
    return None


def scaled_by_slice(pair: Pair) -> Explanation | None:
    """Each row or column has its own factor, as after folding a normalisation into a weight."""
    for axis in pair.axes:
        left, factors, used = 0.0, [], 0
        for old, new in pair.rows(axis):
            energy = (old * old).sum(1)
            factor = np.where(energy > 0, (old * new).sum(1) / energy, 1.0)
            left += _residual(pair, factor[:, None] * old, new)
            if not left < _UNEXPLAINED_SHARE * pair.gap.energy:
                break
            factors.append(factor[(old != new).any(1)])
            used += len(factors[-1])
        else:
            if used and pair.changed >= _ELEMENTS_PER_PARAMETER * used:
                every = np.concatenate(factors)
                low, high = (_number(value, pair, 1.0) for value in (every.min(), every.max()))
                by = f"by {low}" if low == high else f"by factors from {low} to {high}"
                name = axis_name(axis, pair.reference.dim())
                return Explanation(f"{name} scaled", f" {by}{share(pair)}")
    return None


def clamped(pair: Pair) -> Explanation | None:
    low, high = pair.after.low, pair.after.high
    if pair.changed < _ELEMENTS_PER_PARAMETER:
        return None
    if all(equal_values(old.clip(low, high), new).all() for old, new in pair.blocks()):
        return Explanation("clamped", f" to the range {low:.6g} to {high:.6g}")
    return None


def quantised(pair: Pair) -> Explanation | None:
    """Each value moved to the nearest of a few levels."""
    if not pair.roundoff or 2 * pair.changed < pair.numel:
        return None
    levels = np.array([])
    for _, new in pair.blocks():
        levels = np.union1d(levels, new)
        if len(levels) > _GRID_LEVELS:
            return None
    if not 2 <= len(levels) <= pair.numel - _ELEMENTS_PER_PARAMETER:
        return None
    step = float(np.diff(levels).min())
    slack = _FIT_ROUNDOFFS * pair.roundoff * pair.after.peak
    if slack < pair.gap.peak <= step / 2 + slack:
        return Explanation("quantised", f" to {len(levels)} levels, in steps of {step:.3g}")
    return None
