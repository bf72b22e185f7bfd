"""torchao keeps the float modules, and gives them tensor subclasses for weights."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from closecall.quantisation.codes import NAMED, Codes, integers
from closecall.quantisation.grid import (
    PER_ROW,
    PER_TENSOR,
    Block,
    Grid,
    Quantised,
    as_matrix,
    per_element,
)
from closecall.quantisation.libraries.found import Found, comes_from
from closecall.types.errors import Error
from closecall.types.wording import dtype_name

_ELEMENTS = {
    "float4_e2m1fn_x2": "float4_e2m1",
    "fp6_e2m3": "float6_e2m3",
    "fp6_e3m2": "float6_e3m2",
}


def find(module: nn.Module) -> Iterator[Found]:
    for name, tensor in module.named_parameters(recurse=False):
        if comes_from(tensor, "torchao"):
            weight = functools.partial(read_tensor, tensor)
            yield Found(weight=weight, attribute=name, inputs=_inputs(tensor))


def read_tensor(tensor: Any) -> Quantised:
    values, grid = tensor.dequantize(), _grid(tensor)
    if (smoothing := getattr(tensor, "act_pre_scale", None)) is None:
        return Quantised(values, grid)
    # The layer scales its input first, which is the same as scaling the weight's columns.
    scale, offset = (
        None
        if part is None
        else per_element(part, grid.block, as_matrix(values)).expand_as(values) * smoothing
        for part in (grid.scale, grid.offset)
    )
    return Quantised(values * smoothing, dataclasses.replace(grid, scale=scale, offset=offset))


def _grid(tensor: Any) -> Grid:
    kind = type(tensor).__name__
    if kind == "MXTensor":
        block = 1, tensor.block_size
        return Grid(_codes(tensor.elem_dtype), block, power_of_two=True, scale=_mx_scale(tensor))
    if kind == "NVFP4Tensor":
        return Grid(NAMED["float4_e2m1"], (1, tensor.block_size), scale=tensor.get_hp_scales())
    if kind == "NF4Tensor":
        return Grid(NAMED["nf4"], (1, tensor.block_size))
    if kind not in ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor"):
        raise Error(f"torchao's {kind} has no dequantiser that closecall knows")
    codes = _codes(getattr(tensor, "target_dtype", tensor.qdata.dtype))
    block = _block(tensor.block_size, tensor.shape)
    zero = getattr(tensor, "zero_point", None)
    if zero is None or not zero.any():
        return Grid(codes, block, scale=tensor.scale)
    return Grid(codes, block, False, scale=tensor.scale, offset=-zero * tensor.scale.float())


def _mx_scale(tensor: Any) -> Tensor:
    scale: Tensor = tensor.scale
    if tensor.is_swizzled_scales:
        unswizzle = importlib.import_module("torchao.prototype.mx_formats.utils").from_blocked
        scale = unswizzle(scale, tensor.shape[:-1].numel(), tensor.shape[-1] // tensor.block_size)
    return scale.float()


def _codes(dtype: object) -> Codes:
    return NAMED[_ELEMENTS.get(dtype_name(dtype), dtype_name(dtype))]


def _block(sizes: Any, shape: torch.Size) -> Block:
    rows, columns = sizes[0], math.prod(sizes[1:])
    return 0 if 1 < rows == shape[0] else rows, 0 if columns == math.prod(shape[1:]) else columns


def _inputs(tensor: Any) -> Grid | None:
    if getattr(tensor, "activation_quantization", None):
        return Grid(integers(8), PER_ROW, symmetric=False)
    if (settings := getattr(tensor, "act_quant_kwargs", None)) is None:
        return None
    if hasattr(settings, "block_size"):
        codes = _codes(getattr(settings, "elem_dtype", "float4_e2m1"))
        return Grid(codes, (1, settings.block_size), power_of_two=hasattr(settings, "elem_dtype"))
    bits = 7 if getattr(settings, "reduce_range", False) else 8
    codes = _codes(settings.float8_dtype) if hasattr(settings, "float8_dtype") else integers(bits)
    blocks = {"PerTensor": PER_TENSOR, "PerRow": PER_ROW, "PerToken": PER_ROW}
    block = blocks.get(type(settings.granularity).__name__) or tuple(
        settings.granularity.block_size[-2:]
    )
    symmetric = "ASYMMETRIC" not in str(getattr(settings, "mapping_type", ""))
    scale, zero = (getattr(tensor, f"act_quant_{name}", None) for name in ("scale", "zero_point"))
    offset = None if scale is None or zero is None else -zero * scale.float()
    return Grid(codes, block, symmetric, scale=scale, offset=offset)
