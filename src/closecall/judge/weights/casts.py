"""Whether one tensor is the other, rounded. Only an exact match counts as rounding."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from closecall.judge.weights.blocks import Array, cast_roundoff, doubles, equal_values, pieces
from closecall.judge.weights.explanation import Explanation
from closecall.types.finding import Verdict
from closecall.types.wording import count, dtype_name

# The dtypes that a tensor may have passed through, the coarsest first.
_INTERMEDIATE_DTYPES = (
    torch.float8_e5m2,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float16,
    torch.float32,
)
# Inside a dtype's range, truncation errs by under two roundoffs. More means the range was left.
_CAST_ROUNDOFFS = 2.0
# One element can land on a coarser dtype's value by chance, as 0.9 set to 1 does. Several do not.
_FEWEST_CHANGES = 4
# What torch's and optax's optimizers divide by, after a square root.
_SECOND_MOMENT = re.compile(r"\b((max_)?exp_avg_sq|square_avg|nu)\b")
# The square of their usual epsilon, which stands in for anything smaller.
_LEAST_MOMENT = 1e-16
_WIDER = "Keep those tensors in a dtype with a wider range."

Test = Callable[[Tensor, Tensor], Array]


def spacing(values: Array, dtype: torch.dtype) -> Array:
    """The distance from each value to the next larger one in `dtype`: one ulp."""
    limits = torch.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values), limits.tiny))
    step: Array = np.ldexp(limits.eps, exponent - 1)
    return step


def explain_cast(reference: Tensor, candidate: Tensor) -> Explanation | None:
    """For tensors of one shape whose bits differ."""
    old, new = reference.dtype, candidate.dtype
    cast = f"cast from {dtype_name(old)} to {dtype_name(new)}"

    def holds(test: Test) -> bool:
        return all(test(one, other).all() for one, other in _pieces(reference, candidate))

    if holds(_unchanged):
        kind = cast if old != new else "equal but for the sign of a zero or the bits of a NaN"
        return Explanation(
            kind, ", exactly" * (old != new), Verdict.ROUNDING, difference=0.0, limit=0.0
        )
    if not new.is_floating_point or not old.is_floating_point:
        if old != new and holds(lambda one, other: _unchanged(one.to(new), other)):
            return Explanation(f"{cast}, which cannot hold its values")
        return None
    if old != new:
        coarser = max(old, new, key=cast_roundoff)
        routes: dict[str, Test] = {cast: _rounded_through(new), f"{cast} by truncation": _truncated}
        if coarser == new or _has_digits_of_its_own(reference, candidate):
            kind = f"stored in {dtype_name(new)}, and rounded to {dtype_name(old)} in the reference"
            routes[kind] = lambda one, other: (
                _rounded_through(old)(other, one) & _stays_finite(one, other)
            )
            routes[f"{dtype_name(old)} and {dtype_name(new)} casts of one original"] = _share_origin
        for kind, test in routes.items():
            if holds(test):
                return _measured(kind, reference, candidate, coarser, Verdict.ROUNDING)
    for via in _INTERMEDIATE_DTYPES:
        if via not in (old, new) and holds(_rounded_through(via)):
            hidden = cast_roundoff(via) > max(cast_roundoff(old), cast_roundoff(new))
            if hidden and _changes(reference, candidate) < _FEWEST_CHANGES:
                continue
            kind = f"rounded to {dtype_name(via)}, but stored as {dtype_name(new)}"
            verdict = Verdict.IMPRECISE if hidden else Verdict.ROUNDING
            kind = kind if hidden else f"{cast} by way of {dtype_name(via)}"
            return _measured(kind, reference, candidate, max(via, new, key=cast_roundoff), verdict)
    for via in (torch.bfloat16, torch.float16):
        rounded = _rounded_through(via)
        if (
            cast_roundoff(via) > cast_roundoff(old)
            and holds(lambda one, other: rounded(other, one))  # noqa: B023
            and _changes(reference, candidate) >= _FEWEST_CHANGES
        ):
            return Explanation(
                f"equal to the reference once rounded to {dtype_name(via)}",
                ": either the reference was rounded, or the candidate changed by less than that",
                Verdict.INCONCLUSIVE,
                "If the candidate is the original, swap the two sides.",
            )
    return None


def lost_second_moments(name: str, reference: Tensor, candidate: Tensor) -> Explanation | None:
    """For a cast. However small such an element is, its loss makes the next step explode."""
    if not _SECOND_MOMENT.search(name) or reference.shape != candidate.shape:
        return None
    pairs = (map(doubles, pair) for pair in _pieces(reference, candidate))
    lost = sum(int(np.count_nonzero((new == 0) & (old > _LEAST_MOMENT))) for old, new in pairs)
    if not lost:
        return None
    return Explanation(
        f"cast to {dtype_name(candidate.dtype)}, and underflowed",
        f" in {count(lost, 'element')}, which the optimizer divides by",
        Verdict.IMPRECISE,
        _WIDER,
    )


def _pieces(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for one, other in zip(pieces(reference), pieces(candidate), strict=True):
        yield one.cpu().reshape(-1), other.cpu().reshape(-1)


def _unchanged(one: Tensor, other: Tensor) -> Array:
    equal = equal_values(doubles(one), doubles(other))
    if one.is_floating_point() and other.is_floating_point():
        return equal
    # float64 cannot tell large integers apart.
    equal &= (one.to(torch.int64) == other.to(torch.int64)).numpy()
    return equal


def _changes(reference: Tensor, candidate: Tensor) -> int:
    """How many distinct values the changed elements have, at least. A constant counts once."""
    seen: set[float] = set()
    for one, other in _pieces(reference, candidate):
        changed = ~_unchanged(one, other)
        both = zip(doubles(one)[changed], doubles(other)[changed], strict=True)
        for old, new in both:
            seen.add(old - new)
            if len(seen) >= _FEWEST_CHANGES:
                return len(seen)
    return len(seen)


def _has_digits_of_its_own(reference: Tensor, candidate: Tensor) -> bool:
    """An original differs from its cast nearly everywhere. An altered copy does not."""
    changed = nonzero = 0
    for one, other in _pieces(reference, candidate):
        changed += int(np.count_nonzero(~_unchanged(one, other)))
        nonzero += int(np.count_nonzero(doubles(other)))
    return 2 * changed >= nonzero


def _rounded_through(via: torch.dtype) -> Test:
    return lambda one, other: equal_values(doubles(one.to(via), other.dtype), doubles(other))


def _stays_finite(one: Tensor, other: Tensor) -> Array:
    alike: Array = np.isfinite(doubles(one)) == np.isfinite(doubles(other))
    return alike


def _truncated(one: Tensor, other: Tensor) -> Array:
    old, new = doubles(one), doubles(other)
    step = spacing(old, other.dtype)
    return equal_values(np.trunc(old / step) * step, new)


def _share_origin(one: Tensor, other: Tensor) -> Array:
    """Whether some number rounds to both, as when one master copy is cast to two dtypes."""
    old, new = doubles(one), doubles(other)
    # Toward zero from a power of two the spacing halves, so take it between the two values.
    between = np.minimum(np.abs(old), np.abs(new))
    reach = (spacing(between, one.dtype) + spacing(between, other.dtype)) / 2
    near: Array = equal_values(old, new) | (np.abs(old - new) <= reach)
    return near


def _measured(
    kind: str, reference: Tensor, candidate: Tensor, dtype: torch.dtype, verdict: Verdict
) -> Explanation:
    energy = error = 0.0
    overflowed = flushed = 0
    largest = torch.finfo(dtype).max * (1 + cast_roundoff(dtype))
    for one, other in _pieces(reference, candidate):
        old, new = doubles(one), doubles(other)
        if not (fits := np.isfinite(new) & (np.abs(old) <= largest)).all():
            overflowed += int(np.count_nonzero(~fits & ~equal_values(old, new)))
            old, new = old[fits], new[fits]
        flushed += int(np.count_nonzero((new == 0) & (old != 0)))
        gap = new - old
        energy, error = energy + float(old @ old), error + float(gap @ gap)
    difference = math.sqrt(error / energy) if energy else None
    if overflowed:
        rest = f" in {count(overflowed, 'element')}"
        return Explanation(f"{kind}, and overflowed", rest, Verdict.IMPRECISE, _WIDER)
    rest = f"; {count(flushed, 'element')} became zero" if flushed else ""
    if (difference or 0.0) > _CAST_ROUNDOFFS * cast_roundoff(dtype):
        # The reference's own underflow is no fault of the candidate, but it hides any change.
        lossy = Verdict.INCONCLUSIVE if dtype == reference.dtype else Verdict.IMPRECISE
        return Explanation(f"{kind}, and underflowed", rest, lossy, _WIDER, difference)
    if verdict.safe:
        return Explanation(
            kind, rest, verdict, difference=difference, limit=2 * cast_roundoff(dtype)
        )
    stored = max(cast_roundoff(reference.dtype), cast_roundoff(candidate.dtype))
    lost = math.log2(cast_roundoff(dtype) / stored)
    advice = f"Look for a cast to {dtype_name(dtype)} on the way."
    return Explanation(
        kind, f", which loses {lost:.0f} bits{rest}", verdict, advice, difference, bits_lost=lost
    )
