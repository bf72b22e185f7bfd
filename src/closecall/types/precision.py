"""The error that a value is entitled to, given the format that holds it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Precision(NamedTuple):
    """A number format. `str()` gives its name."""

    name: str
    # Half the spacing at 1: rounding to nearest moves a value by at most this share of itself.
    # Zero for integers, and for 8-bit floats, whose rounding is part of the maths.
    roundoff: float

    def __str__(self) -> str:
        return self.name

    @property
    def rounds(self) -> bool:
        return self.roundoff > 0

    @property
    def is_half(self) -> bool:
        """Coarser than float32, so that small bugs hide in its noise."""
        return self.roundoff > FLOAT32.roundoff

    @property
    def is_double(self) -> bool:
        """As fine as the shadow, which then cannot show its error."""
        return self.roundoff <= FLOAT64.roundoff

    def coarser_than(self, other: Precision) -> bool:
        return self.roundoff > other.roundoff


_SIGNIFICANT_BITS = {
    "float64": 53,
    "complex128": 53,
    "float32": 24,
    "complex64": 24,
    "float16": 11,
    "complex32": 11,
    "bfloat16": 8,
}


@functools.cache
def precision_of(dtype: Hashable) -> Precision:
    """From a torch or NumPy dtype, or its name."""
    name = str(dtype).removeprefix("torch.")
    return Precision(name, 2.0 ** -_SIGNIFICANT_BITS[name] if name in _SIGNIFICANT_BITS else 0.0)


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=lambda precision: precision.roundoff)


FLOAT64 = precision_of("float64")
FLOAT32 = precision_of("float32")
FLOAT16 = precision_of("float16")
BFLOAT16 = precision_of("bfloat16")

# Two float64 results of the same maths agree to about 1e-15, and to 1e-12 after a long or badly
# conditioned sum. The smallest bug that changes a float32 bit moves one by 1e-9.
EQUAL_IN_FLOAT64 = 1e-11
# Harmless pairs stay within a few times float64's own noise, and the smallest bugs that change a
# float32 bit are 1e5 times it. The line is near the harmless end, where a mistake is the lesser.
SAME_MATHS = 100

# From one seed, `randn` is 3 roundoffs apart between instruction sets, and `orthogonal_` 12.
ONE_SEED_ROUNDOFFS = 32


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
