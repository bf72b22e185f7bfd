"""Common primitives on torch's kernels. XLA would compile each one anew for every shape."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from jax.extend.core import JaxprEqn
from torch import Tensor

from closecall.types.precision import precision_of

Params = Mapping[str, Any]

_POINTWISE = "cos erf erfc exp log log1p rsqrt sin sqrt square tanh"


def _broadcast(p: Params, x: Tensor) -> Tensor:
    sizes = dict(zip(p["broadcast_dimensions"], x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(p["shape"]))]).expand(p["shape"])


def _concatenate(p: Params, *parts: Tensor) -> Tensor:
    return torch.cat(parts, p["dimension"])


def _reshape(p: Params, x: Tensor) -> Tensor:
    return (x if p["dimensions"] is None else x.permute(p["dimensions"])).reshape(p["new_sizes"])


def _slice(p: Params, x: Tensor) -> Tensor:
    return x[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))
    ]


def _dot(p: Params, x: Tensor, y: Tensor) -> Tensor:
    (x_summed, y_summed), (x_batch, y_batch) = p["dimension_numbers"]
    shared = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    x_axes = list(range(x.ndim))
    y_axes = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [axis for axis in (*x_axes, *y_axes) if axis not in shared.values()]
    return torch.einsum(x, x_axes, y, y_axes, [*x_batch, *free])


def _plainly(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda p, *operands: function(*operands)


# These give XLA's bits in any float dtype.
_SAME_BITS: dict[str, Callable[..., Any]] = {
    "abs": _plainly(torch.abs),
    "add": _plainly(torch.add),
    "add_any": _plainly(torch.add),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "div": _plainly(torch.div),
    "max": _plainly(torch.maximum),
    "min": _plainly(torch.minimum),
    "mul": _plainly(torch.mul),
    "neg": _plainly(torch.neg),
    "reshape": _reshape,
    "slice": _slice,
    "split": lambda p, x: x.split(list(map(int, p["sizes"])), p["axis"]),
    "squeeze": lambda p, x: x.squeeze(tuple(p["dimensions"])),
    "stop_gradient": lambda p, x: x,
    "sub": _plainly(torch.sub),
    "transpose": lambda p, x: x.permute(p["permutation"]),
}
# These mean the same and round otherwise, so they serve for the shadow only.
_SAME_MATHS: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "integer_pow": lambda p, x: x ** p["y"],
    "logistic": _plainly(torch.sigmoid),
    "reduce_sum": lambda p, x: x.sum(tuple(p["axes"])) if p["axes"] else x,
}
_SAME_MATHS.update({name: _plainly(getattr(torch, name)) for name in _POINTWISE.split()})


def shortcut(eqn: JaxprEqn, operands: Sequence[Any], *, shadow: bool) -> list[Tensor] | None:
    name = eqn.primitive.name
    rule = _SAME_BITS.get(name) or (_SAME_MATHS.get(name) if shadow else None)
    if rule is None or not all(isinstance(x, Tensor) and x.is_floating_point() for x in operands):
        return None
    avals: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    dtypes = {aval.dtype for aval in avals}
    if not all(precision_of(dtype).rounds for dtype in dtypes) or (len(dtypes) > 1 and not shadow):
        return None
    results = rule(eqn.params, *operands)
    return [results] if isinstance(results, Tensor) else list(results)
