"""compressed-tensors, as llm-compressor writes it for vLLM: packed integers, int8 and float8."""

import functools
import importlib

import torch

from closecall.quantisation.codes import integers, small_float
from closecall.quantisation.grid import Quantised
from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.packed import from_codes
from closecall.types.errors import Error

_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_g_idx", "weight_scale"),
    *("weight_scale_inv", "weight_zero_point", "input_scale", "input_zero_point"),
)
# Blocks of float8 weights have this side, and the last one may be cut short.
_BLOCK = 128


def find(entries: Entries, settings: Settings) -> Stored | None:
    held = entries.get("weight_packed", entries.get("weight"))
    if held is None or not {"weight_scale", "weight_scale_inv"} & entries.keys():
        return None
    if "weight_packed" not in entries and held.element_size() > 1:
        return None
    return Stored(f"compressed-tensors {held.dtype}", functools.partial(_read, entries), _PARTS)


def _read(entries: Entries, shape: torch.Size) -> Quantised:
    scale = entries["weight_scale" if "weight_scale" in entries else "weight_scale_inv"]
    scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
    zero = entries.get("weight_zero_point", torch.zeros_like(scale))
    held = entries.get("weight_packed", entries.get("weight"))
    assert held is not None
    if held.dtype is torch.int32:
        rows, columns = entries["weight_shape"].tolist()
        bits = 32 * held.shape[1] // columns
        held, codes = _unpack(held, bits, torch.Size((rows, columns)), 1), integers(bits)
        zero = _unpack(zero, bits, scale.shape, 0) if zero.dtype is torch.int32 else zero
    elif held.dtype is torch.uint8:
        raise Error("the packed floats of compressed-tensors cannot be read")
    else:
        codes = small_float(held.dtype) if held.is_floating_point() else integers(8)
    rows, columns = (
        0 if count == 1 else whole // count if whole % count == 0 else _BLOCK
        for count, whole in zip(scale.shape, (len(held), held[0].numel()), strict=True)
    )
    dtype, zero = scale.dtype, zero.float().view_as(scale)
    if (groups := entries.get("weight_g_idx")) is not None and groups.min() >= 0:
        scale, zero = scale[:, groups.long()], zero[:, groups.long()]
    return from_codes(codes, (rows, columns), held, scale, zero, dtype)


def _unpack(words: torch.Tensor, bits: int, shape: torch.Size, axis: int) -> torch.Tensor:
    try:
        library = importlib.import_module("compressed_tensors.compressors.pack_quantized.helpers")
    except ImportError:
        raise Error("unpacking it needs: pip install 'closecall[compressed-tensors]'") from None
    codes: torch.Tensor = library.unpack_from_int32(words, bits, shape, packed_dim=axis)
    return codes
