"""What the float formats can hold."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Half the spacing at 1: rounding to nearest moves a value by at most this share of itself.
_ROUNDOFF = {
    "float64": 2.0**-53,
    "complex128": 2.0**-53,
    "float32": 2.0**-24,
    "complex64": 2.0**-24,
    "float16": 2.0**-11,
    "complex32": 2.0**-11,
    "bfloat16": 2.0**-8,
}
FLOAT64_ROUNDOFF = _ROUNDOFF["float64"]
FLOAT32_ROUNDOFF = _ROUNDOFF["float32"]
# From one seed, `randn` is 3 roundoffs apart between instruction sets, and `orthogonal_` 12.
ONE_SEED_ROUNDOFFS = 32


@functools.cache
def roundoff(dtype: Hashable) -> float:
    """Zero for integers, and for 8-bit floats, whose rounding is part of the maths."""
    return _ROUNDOFF.get(str(dtype).removeprefix("torch."), 0.0)


def is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
