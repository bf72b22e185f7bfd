"""torch.ao.quantization: dynamic and static int8, in modules that hold packed weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from closecall.quantisation.codes import integers, small_float
from closecall.quantisation.grid import PER_COLUMN, PER_ROW, PER_TENSOR, Grid, Quantised
from closecall.quantisation.libraries.found import (
    Forward,
    Found,
    comes_from,
    convolution,
    embedding,
    linear,
)
from closecall.types.errors import Error

_BITS = {torch.qint8: 8, torch.quint8: 8, torch.quint4x2: 4}


def find(module: nn.Module) -> Iterator[Found]:
    layer: Any = module
    if not comes_from(layer, "torch.ao.nn.quantized"):
        return
    from torch.ao.nn import quantized

    if isinstance(layer, quantized.Linear | quantized.Conv1d | quantized.Conv2d | quantized.Conv3d):
        yield _weighted(layer, linear if isinstance(layer, quantized.Linear) else convolution)
    elif type(layer) is quantized.Embedding:
        yield Found(weight=functools.partial(_weight, layer), forward=embedding)
    elif isinstance(layer, quantized.Quantize):
        yield Found(outputs=_outputs(layer), forward=lambda module, input: input)
    elif isinstance(layer, quantized.DeQuantize):
        yield Found(forward=lambda module, input: input)
    elif isinstance(layer, quantized.LayerNorm):
        floats = {"weight": layer.weight, "bias": layer.bias}
        yield Found(outputs=_outputs(layer), forward=nn.LayerNorm.forward, floats=lambda: floats)
    elif isinstance(layer, nn.RNNBase | quantized.dynamic.modules.rnn.RNNBase):
        raise Error(
            f"The weights of torch.ao's {type(layer).__name__} cannot be read. To check the rest, "
            "leave the recurrent layers in floats: quantize_dynamic(model, {torch.nn.Linear})."
        )


def _weighted(layer: Any, forward: Forward) -> Found:
    dynamic = comes_from(layer, "torch.ao.nn.quantized.dynamic")
    in_integers = dynamic and getattr(layer._packed_params, "dtype", None) is not torch.float16
    rectifies = "ReLU" in type(layer).__name__
    return Found(
        weight=functools.partial(_weight, layer),
        # The x86 kernels keep one bit free, so that their 16-bit sums cannot overflow.
        inputs=Grid(integers(7), PER_TENSOR, symmetric=False) if in_integers else None,
        outputs=None if dynamic else _outputs(layer),
        forward=(lambda module, input: forward(module, input).relu()) if rectifies else forward,
        floats=lambda: {"bias": layer.bias()},
    )


def static_grid(scale: float, zero_point: int, dtype: torch.dtype = torch.quint8) -> Grid:
    zero = zero_point - (128 if dtype is torch.quint8 else 0)
    step, offset = (torch.tensor(value, device="cpu") for value in (scale, -zero * scale))
    return Grid(integers(8), PER_TENSOR, symmetric=False, scale=step, offset=offset)


def _outputs(layer: Any) -> Grid:
    return static_grid(
        float(layer.scale), int(layer.zero_point), getattr(layer, "dtype", torch.quint8)
    )


def _weight(layer: Any) -> Quantised:
    return read_tensor(layer.weight())


def read_tensor(tensor: Tensor) -> Quantised:
    if not tensor.is_quantized:
        unscaled = torch.ones((), device="cpu")
        return Quantised(tensor, Grid(small_float(torch.float16), PER_TENSOR, scale=unscaled))
    codes = integers(_BITS[tensor.dtype])
    unsigned = 0 if tensor.dtype is torch.qint8 else -codes.low
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        block = PER_TENSOR
        scale, zero = (
            torch.tensor(v, device="cpu") for v in (tensor.q_scale(), tensor.q_zero_point())
        )
    else:
        block = PER_COLUMN if tensor.q_per_channel_axis() else PER_ROW
        scale, zero = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    offset = (unsigned - zero) * scale
    grid = Grid(
        codes, block, not offset.any(), scale=scale, offset=offset if offset.any() else None
    )
    return Quantised(tensor.dequantize(), grid)
