"""Other values for one input. Each kind is one entry of `KINDS`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.fuzzing.example import Role
from closecall.types.precision import precision_of

# The label that torch's losses ignore.
IGNORED = -100
# The exponential of this many times a normal draw overflows float32, and its square float16.
_LARGE = 2.0**7
# Beyond the -10,000 that stands for minus infinity in many kernels.
_HUGE = 2.0**14
# Its square underflows float16's normal range.
_SMALL = 2.0**-10
# A variance that is taken as a difference of squares has no digit left at this offset in float32.
_OFFSET = 2.0**11


class Kind(NamedTuple):
    roles: tuple[Role, ...]
    # Completes "args[0] ...".
    words: str
    # From float64 values, the dtype that will hold them, and uniform draws of the same shape.
    change: Callable[[Tensor, torch.dtype, Tensor], Tensor]


def _spread(x: Tensor) -> Tensor:
    finite = x.nan_to_num(0.0, 0.0, 0.0)
    return finite.square().mean().sqrt()


def _offset(x: Tensor, dtype: torch.dtype, _: Tensor) -> Tensor:
    """In half precision, the largest one that leaves the values a step or two apart."""
    fits = 1 / (precision_of(dtype).roundoff or 1)
    return x + _spread(x) * min(_OFFSET, fits)


def _ties(x: Tensor, *_: object) -> Tensor:
    """Three values that the example has, so that the largest and smallest of a row repeat."""
    ordered = x.flatten().sort().values
    low, middle, high = (ordered[len(ordered) * sixths // 6] for sixths in (1, 3, 5))
    lower, upper = (ordered[len(ordered) * thirds // 3] for thirds in (1, 2))
    return high.where(x >= upper, middle.where(x >= lower, low))


def _in_first_row(x: Tensor, value: Tensor | float) -> Tensor:
    changed = x.clone()
    changed.view(-1, x.size(-1) if x.ndim else 1)[0] = value
    return changed


def _start_of_rows(x: Tensor) -> Tensor:
    """More than half of each row, which covers the first block of a kernel that takes several."""
    length = x.size(-1) if x.ndim else 1
    return torch.arange(length, device=x.device) < length * 3 // 4


def _levels(mask: Tensor) -> tuple[Tensor, Tensor]:
    """A mask that is all ones, or all zeros, does not show both."""
    low, high = mask.min(), mask.max()
    return (low, high) if low != high else (torch.zeros_like(low), torch.ones_like(low))


def _mask(pick: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """`pick` says where the mask gets its higher value."""

    def change(x: Tensor, _: torch.dtype, draws: Tensor) -> Tensor:
        low, high = _levels(x)
        return high.where(pick(x == high, draws).expand(x.shape), low)

    return change


_DATA, _MASK, _INTEGERS = (Role.DATA,), (Role.MASK,), (Role.INTEGERS,)
KINDS: dict[str, Kind] = {
    "varied": Kind(
        (Role.CONSTANT,),
        "is not constant",
        lambda x, _, draws: x + (draws - 0.5) * x.abs().clamp(min=1),
    ),
    "large": Kind(_DATA, f"is {_LARGE:,.0f} times as large", lambda x, *_: x * _LARGE),
    "negative": Kind(_DATA, "is negative throughout", lambda x, *_: -x.abs() - _spread(x) / 8),
    # Ties come first, because an offset makes them too in half precision.
    "ties": Kind(_DATA, "has ties", _ties),
    "offset": Kind(_DATA, "has a large offset", _offset),
    "zeros": Kind(_DATA, "has exact zeros", lambda x, _, draws: x.where(draws > 0.3, 0)),
    "halves": Kind(_DATA, "lies halfway between whole numbers", lambda x, *_: x.floor() + 0.5),
    "zero row": Kind(_DATA, "has a row of zeros", lambda x, *_: _in_first_row(x, 0)),
    "both signs": Kind(_DATA, "has both signs", lambda x, _, draws: x.where(draws > 0.5, -x)),
    "far below": Kind(_DATA, "is far below zero", lambda x, *_: -(x.abs() + _spread(x)) * _LARGE),
    "small": Kind(_DATA, f"is {1 / _SMALL:,.0f} times smaller", lambda x, *_: x * _SMALL),
    "positive": Kind(_DATA, "is positive throughout", lambda x, *_: x.abs() + _spread(x) / 8),
    "huge": Kind(_DATA, f"is {_HUGE:,.0f} times as large", lambda x, *_: x * _HUGE),
    "masked": Kind(
        _DATA,
        "has minus infinity at the start of each row",
        lambda x, *_: x.masked_fill(_start_of_rows(x), -torch.inf),
    ),
    "random mask": Kind(_MASK, "is a random mask", _mask(lambda _, draws: draws > 0.5)),
    "start off": Kind(
        _MASK, "is off at the start of each row", _mask(lambda on, _: ~_start_of_rows(on))
    ),
    "start on": Kind(
        _MASK, "is off at the end of each row", _mask(lambda on, _: _start_of_rows(on))
    ),
    "row off": Kind(_MASK, "is off for a whole row", _mask(lambda on, _: _in_first_row(on, False))),
    "row on": Kind(_MASK, "is on for a whole row", _mask(lambda on, _: _in_first_row(on, True))),
    "ignored": Kind(
        _INTEGERS,
        "has ignored labels",
        lambda x, _, draws: x.masked_fill((draws < 0.3) | (draws == draws.min()), IGNORED),
    ),
    "repeats": Kind(
        _INTEGERS, "repeats one value", lambda x, _, draws: x.where(draws > 0.6, x.flatten()[0])
    ),
    "zero index": Kind(
        _INTEGERS, "has zeros", lambda x, _, draws: x.masked_fill(draws == draws.min(), 0)
    ),
    "shuffled": Kind(
        _INTEGERS,
        "is shuffled",
        lambda x, _, draws: x.flatten()[draws.flatten().argsort()].view(x.shape),
    ),
}


def changed_values(kind: str, tensor: Tensor, seed: int, ignored: int = IGNORED) -> Tensor:
    """On the CPU, in the tensor's dtype. What that dtype cannot hold is clipped."""
    values = tensor.detach().cpu().contiguous()
    wide = torch.view_as_real(values).double() if values.is_complex() else values.double()
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(wide.shape, generator=generator, dtype=torch.float64, device="cpu")
    real = values.real.dtype if values.is_complex() else values.dtype
    changed = KINDS[kind].change(wide, real, draws)
    if kind == "ignored":
        changed = changed.where(changed != IGNORED, ignored)
    if real.is_floating_point:
        largest = torch.finfo(real).max
        changed = changed.clamp(-largest, largest).where(changed.isfinite(), changed)
    changed = changed.to(real)
    return torch.view_as_complex(changed.contiguous()) if values.is_complex() else changed
