"""The numbers that a quantised format can store, before any scale is applied."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.types.wording import dtype_name

# A value may then get the wrong code only if it is within 0.002 steps of a tie.
_CELLS_PER_GAP = 256


@dataclass(frozen=True)
class Codes:
    name: str
    low: float
    high: float
    # For values between `low` and `high`: the nearest code, and at least the gap around them.
    nearest: Callable[[Tensor], Tensor]
    # None where the gap is 1 throughout.
    spacing: Callable[[Tensor], Tensor] | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codes) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)


def integers(bits: int) -> Codes:
    """Signed. Unsigned codes are the same grid with another offset."""
    half = 2 ** (bits - 1)
    return Codes(f"int{bits}", -half, half - 1, torch.round)


def small_float(dtype: torch.dtype) -> Codes:
    limits = torch.finfo(dtype)
    return Codes(
        dtype_name(dtype),
        -limits.max,
        limits.max,
        lambda values: values.to(dtype).to(values.dtype),
        lambda values: values.abs().clamp_(min=limits.tiny).mul_(limits.eps),
    )


def codebook(name: str, levels: Sequence[float]) -> Codes:
    """Codes are looked up in a table of narrow cells, which is far quicker than a search."""
    table = torch.tensor(sorted(set(levels)), dtype=torch.float32, device="cpu")
    middles, gaps = (table[1:] + table[:-1]) / 2, table.diff()
    low, high = float(table[0]), float(table[-1])
    last = math.ceil(_CELLS_PER_GAP * (high - low) / float(gaps.min()))

    def look_up(entries: Tensor, bounds: Tensor) -> Callable[[Tensor], Tensor]:
        @functools.cache
        def cells(device: torch.device) -> Tensor:
            centres = torch.linspace(low, high, last + 1, dtype=torch.float32, device="cpu")
            return entries[torch.bucketize(centres, bounds)].to(device)

        def found(values: Tensor) -> Tensor:
            places = (values - low).mul_(last / (high - low)).round_().int().clamp_(0, last)
            return cells(values.device).index_select(0, places.flatten()).view(values.shape)

        return found

    return Codes(name, low, high, look_up(table, middles), look_up(gaps, table[1:-1]))


def minifloat(name: str, exponent_bits: int, mantissa_bits: int) -> Codes:
    """The 4-bit and 6-bit elements of the OCP microscaling formats, which have no infinity."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    magnitudes = [
        ((exponent > 0) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return codebook(name, [sign * value for value in magnitudes for sign in (-1, 1)])


def _normal_float4() -> Codes:
    """Quantiles of the normal distribution, as in QLoRA (https://arxiv.org/abs/2305.14314)."""
    outermost = 1 - (1 / 32 + 1 / 30) / 2
    positive, negative = (
        torch.special.ndtri(torch.linspace(0.5, outermost, count, device="cpu")) for count in (9, 8)
    )
    return codebook("nf4", (torch.cat([positive, -negative]) / positive[-1]).tolist())


# What `precision=` can name, besides the float dtypes.
NAMED: dict[str, Codes] = {
    codes.name: codes
    for codes in (
        *map(integers, range(2, 9)),
        *map(small_float, (torch.float8_e4m3fn, torch.float8_e5m2)),
        *map(small_float, (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)),
        minifloat("float6_e2m3", 2, 3),
        minifloat("float6_e3m2", 3, 2),
        minifloat("float4_e2m1", 2, 1),
        _normal_float4(),
    )
}
