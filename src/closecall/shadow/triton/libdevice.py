"""The functions of CUDA's libdevice, which Triton's own interpreter lacks."""

import re
from collections.abc import Callable

import numpy as np
import torch

from closecall.shadow.triton.values import Array, Unsupported

Function = Callable[..., Array]


def from_torch(function: Callable[..., torch.Tensor]) -> Function:
    return lambda *arrays: function(*(torch.from_numpy(np.array(a)) for a in arrays)).numpy()


_ALIKE = "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh sqrt cbrt hypot copysign"
SMOOTH: dict[str, Function] = {
    **{name: getattr(np, name) for name in f"{_ALIKE} fabs fmax fmin".split()},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
    },
    **{
        name: from_torch(getattr(torch.special, name))
        for name in ("erf", "erfc", "erfcx", "erfinv")
    },
    "lgamma": from_torch(torch.lgamma),
    "normcdf": from_torch(torch.special.ndtr),
    "normcdfinv": from_torch(torch.special.ndtri),
    "cyl_bessel_i0": from_torch(torch.special.i0),
    "cyl_bessel_i1": from_torch(torch.special.i1),
    "pow": np.power,
    "powi": np.power,
    "ldexp": np.ldexp,
    "exp10": lambda x: 10.0**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": np.reciprocal,
    "div": np.divide,
    "divide": np.divide,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: x.clip(0, 1),
}


def _half_away_from_zero(x: Array) -> Array:
    whole: Array = np.trunc(x + np.copysign(np.nextafter(0.5, 0), x))
    return whole


STEPS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "isnan", "isinf")},
    **dict.fromkeys(("nearbyint", "llrint", "float2int"), np.rint),
    **dict.fromkeys(("round", "llround"), _half_away_from_zero),
    **dict.fromkeys(("finite", "isfinite"), np.isfinite),
    "signbit": np.signbit,
}


def function_name(symbol: str) -> str:
    """`__nv_fast_expf` is `exp`. A letter before or after the name gives the type."""
    stem = re.sub(r"^__nv_(fast_)?|_rn$", "", symbol)
    for name in (stem, stem[:-1], stem[1:]):
        if name in SMOOTH or name in STEPS or name == "fmod":
            return name
    raise Unsupported(f"calls {symbol}")
