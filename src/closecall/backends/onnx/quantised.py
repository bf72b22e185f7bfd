"""The exact meaning of ONNX's quantised ops. Sums of 8-bit products are exact in float64."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from closecall.backends.onnx import windows
from closecall.backends.onnx.graph import Body
from closecall.types.precision import is_float

Attributes = Mapping[str, Any]


def along(values: Tensor, axis: int, like: Tensor) -> Tensor:
    """A vector, shaped to broadcast along one axis of `like`."""
    return values.reshape(-1, *[1] * (like.ndim - axis % like.ndim - 1)) if like.ndim else values


def _spread(a: Attributes, values: Tensor, like: Tensor) -> Tensor:
    """A scale or zero point that is given per tensor, per channel or per block."""
    axis = a.get("axis", 1)
    if block := a.get("block_size"):
        return values.repeat_interleave(block, axis).narrow(axis, 0, like.shape[axis])
    return along(values, axis, like)


def _centred(levels: Tensor, zero: Tensor | None, axis: int | None = None) -> Tensor:
    if zero is not None and axis is not None and zero.ndim == 1:
        zero = along(zero, axis, levels)
    return levels.double() if zero is None else levels.double() - zero.double()


def _to_levels(steps: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    levels = steps.round() if zero is None else steps.round() + zero.double()
    return levels.clamp(limits.min, limits.max).to(dtype)


def quantize(
    a: Attributes, dtype: torch.dtype, x: Tensor, scale: Tensor, zero: Tensor | None = None
) -> Tensor:
    zero = None if zero is None else _spread(a, zero, x)
    return _to_levels(x / _spread(a, scale, x), zero, dtype)


def _dequantize(a: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return _centred(x, None if zero is None else _spread(a, zero, x)) * _spread(a, scale, x)


def _quantize_dynamically(a: Attributes, x: Tensor) -> tuple[Tensor, ...]:
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = ((high - low) / torch.iinfo(torch.uint8).max).where(high > low, 1.0)
    zero = _to_levels(-low / scale, None, torch.uint8)
    return _to_levels(x / scale, zero, torch.uint8), scale, zero


def _matmul(x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None) -> Tensor:
    return _centred(x, x_zero, -2) @ _centred(w, w_zero)


def _matmul_integer(
    a: Attributes, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return _matmul(x, w, x_zero, w_zero).int()


def _conv_integer(
    a: Attributes, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    return windows.convolution(a, _centred(x, x_zero), _centred(w, w_zero, 0)).int()


def _linear_matmul(a: Attributes, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = operands
    steps = _matmul(x, w, x_zero, w_zero) * x_scale * w_scale / scale
    return _to_levels(steps, zero, zero.dtype)


def _linear_conv(a: Attributes, *operands: Tensor) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
    sums = _conv_integer(a, x, w, x_zero, w_zero).double()
    if bias and bias[0] is not None:
        sums = sums + along(bias[0], 1, sums)
    return _to_levels(sums * x_scale * along(w_scale, 1, sums) / scale, zero, zero.dtype)


def _matmul_to_float(
    a: Attributes,
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    result = _matmul(x, w, x_zero, w_zero) * (x_scale * w_scale)
    return result if bias is None else result + bias


def _dynamic_matmul(a: Attributes, x: Tensor, w: Tensor, w_scale: Tensor, *more: Any) -> Tensor:
    levels, scale, zero = _quantize_dynamically(a, x)
    return _matmul_to_float(a, levels, w, scale, w_scale, zero, *more)


RULES: dict[str, Callable[..., Any]] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _linear_conv,
    "QLinearMatMul": _linear_matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.MatMulIntegerToFloat": _matmul_to_float,
}
# Their integer results are roundings of floats.
ROUND_TO_LEVELS = frozenset(
    ("DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul", "QuantizeLinear")
)
# They round to levels inside, and return floats.
ROUND_INSIDE = frozenset(("com.microsoft.DynamicQuantizeMatMul",))
# They leave a kernel no freedom, so where it disagrees with the rule, the kernel is wrong.
WHOLE_NUMBERS = frozenset(("ConvInteger", "MatMulInteger"))


def without_flips(real: Tensor, exact: Tensor) -> Tensor:
    """`exact`, with the real level wherever that is a neighbour: a near-tie may fall either way."""
    if is_float(real):
        return exact
    return real.long().where((real.long() - exact.long()).abs() <= 1, exact.long())


def grid_names(body: Body) -> set[str]:
    """The initializers that hold quantised weights, and their scales and zero points."""
    dynamic = {
        name
        for step in body.steps
        if step.op == "DynamicQuantizeLinear"
        for name in step.proto.output
    }
    stored = {name for name, tensor in body.stored.items() if tensor.element_size() == 1}
    found = {name for name in stored if body.stored[name].dtype is not torch.bool}
    for step in body.steps:
        # A dynamic model multiplies a weight's scale by its input's, in a plain Mul.
        if step.op in (*RULES, *ROUND_TO_LEVELS) or dynamic.intersection(step.inputs):
            found.update(step.inputs)
    return found & body.stored.keys() & body.initializers
