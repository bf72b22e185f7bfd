"""Triton's elementwise ops as NumPy functions, under the names that its front end calls them by."""

from typing import Any

import numpy as np

from closecall.shadow.triton import libdevice
from closecall.shadow.triton.arithmetic import Function
from closecall.shadow.triton.values import Array


def to_integer(data: Array, dtype: Any) -> Array:
    """A GPU saturates, and gives 0 for NaN."""
    limits = np.iinfo(dtype.name)
    within = np.nan_to_num(data).clip(limits.min, np.nextafter(limits.max + 1.0, 0))
    return within.astype(dtype.name)


def _quotient(a: Array, b: Array) -> Array:
    """Integer division rounds towards zero."""
    whole: Array = (a - np.fmod(a, b)) // b
    return whole


def _wrapping(function: Function) -> Function:
    """NumPy's booleans do not add as one-bit integers do."""
    return lambda a, b: a ^ b if a.dtype == bool else function(a, b)


def _shift(kind: str) -> Function:
    return lambda a, b: (a.view(f"{kind}{a.itemsize}") >> b.astype(f"{kind}{a.itemsize}")).view(
        a.dtype
    )


def _high_half(a: Array, b: Array) -> Array:
    unsigned, wide = f"u{a.itemsize}", np.uint64 if a.itemsize < 8 else object
    product = a.view(unsigned).astype(wide) * b.view(unsigned).astype(wide)
    high: Array = (product >> 8 * a.itemsize).astype(unsigned).view(a.dtype)
    return high


INTEGER: dict[str, Function] = {
    "add": _wrapping(np.add),
    "sub": _wrapping(np.subtract),
    "mul": np.multiply,
    "sdiv udiv": _quotient,
    "srem urem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "ashr": _shift("i"),
    "lshr": _shift("u"),
    "minsi minui": np.minimum,
    "maxsi maxui": np.maximum,
    "iabs": np.abs,
    "umulhi": _high_half,
}
COMPARISONS: dict[str, Function] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
# The builder's names -> the name in a report, and the function.
ROUNDING: dict[str, tuple[str, Function]] = {
    "fadd": ("add", np.add),
    "fsub": ("sub", np.subtract),
    "fmul": ("mul", np.multiply),
    "fdiv precise_divf approx_divf": ("div", np.divide),
    "sqrt precise_sqrt": ("sqrt", np.sqrt),
    **{
        name: (name, libdevice.SMOOTH[name])
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "erf", "rsqrt", "fma")
    },
}
NOT_ROUNDING: dict[str, tuple[str, Function]] = {
    "fneg": ("neg", np.negative),
    "fabs": ("abs", np.abs),
    "minimumf": ("minimum", np.minimum),
    "minnumf": ("minimum", np.fmin),
    "maximumf": ("maximum", np.maximum),
    "maxnumf": ("maximum", np.fmax),
}
