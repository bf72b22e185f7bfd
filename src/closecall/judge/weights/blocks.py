"""Walking over tensors in small pieces, so that memory stays flat however large they are."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.types.precision import precision_of

Array = np.ndarray[Any, Any]

# 512 KB in float64: a few such temporaries stay in a core's cache.
BLOCK = 2**16
# Tests that keep a number per row, or a whole row, give up beyond this many: 32 MB in float64.
LONGEST_AXIS = 2**22
# An odd multiplier that spreads bits well: 2**64 divided by the golden ratio.
MIXER = np.uint64(0x9E3779B97F4A7C15)
# Sparse tensors are compared as dense ones, which at this size take 1 GB in float32.
_LARGEST_SPARSE = 2**28

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def plain(tensor: Tensor) -> Tensor | None:
    """The values as a dense, real tensor, or None where there are none to read."""
    if tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        # A wrapper keeps its data elsewhere, in a form that only it knows.
        return None
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        if tensor.numel() > _LARGEST_SPARSE:
            return None
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if str(tensor.dtype).startswith(("torch.bits", "torch.float4")):
        return bits(tensor)
    return tensor


def bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def pieces(tensor: Tensor, size: int = BLOCK) -> Iterator[Tensor]:
    """Views that cover the tensor in reading order. Equal shapes are cut alike."""
    if tensor.numel() <= size:
        if tensor.numel():
            yield tensor
    elif (row := math.prod(tensor.shape[1:])) > size:
        for index in range(len(tensor)):
            yield from pieces(tensor[index], size)
    else:
        for start in range(0, len(tensor), size // row):
            yield tensor[start : start + size // row]


def doubles(piece: Tensor, via: torch.dtype | None = None) -> Array:
    """The values in float64, after rounding to `via`."""
    return piece.cpu().to(via or piece.dtype).to(torch.float64).numpy()


def cast_roundoff(dtype: torch.dtype) -> float:
    """`Precision.roundoff`, extended to 8-bit floats: in a checkpoint they are just a cast."""
    precision = precision_of(dtype)
    if precision.rounds or not dtype.is_floating_point:
        return precision.roundoff
    return torch.finfo(dtype).eps / 2


def shared_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """The dtype in which a tensor and its cast are equal: the coarser of two floats."""
    if first == second:
        return first
    if first.is_floating_point and second.is_floating_point:
        return max(first, second, key=lambda dtype: (cast_roundoff(dtype), str(dtype)))
    return torch.float64 if first.is_floating_point or second.is_floating_point else torch.int64


def equal_values(first: Array, second: Array) -> Array:
    equal: Array = (first == second) | ((first != first) & (second != second))
    return equal
