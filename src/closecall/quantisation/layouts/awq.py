"""AWQ's GEMM layout: 4-bit codes and zero points, packed and interleaved along the outputs."""

import functools

import torch
from torch import Tensor

from closecall.quantisation.codes import integers
from closecall.quantisation.grid import Quantised
from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.packed import from_codes, unpacked
from closecall.types.errors import Error

_PARTS = "qweight", "qzeros", "scales"
# Where each of eight neighbours lies in their 32 bits.
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


def find(entries: Entries, settings: Settings) -> Stored | None:
    if not entries.keys() >= set(_PARTS):
        return None
    by_shape = entries["qweight"].shape[1:] == entries["qzeros"].shape[1:]
    if not (by_shape or settings.get("quant_method") == "awq"):
        return None
    version = str(settings.get("version", "gemm")).lower()
    return Stored("AWQ", functools.partial(_read, entries, version), _PARTS)


def _read(entries: Entries, version: str, shape: torch.Size) -> Quantised:
    if version != "gemm":
        raise Error(f"AWQ's {version} layout cannot be read")
    codes, scale = integers(4), entries["scales"].T
    held, zero = (_in_order(entries[name]) + codes.low for name in _PARTS[:2])
    return from_codes(codes, (1, held.shape[1] // scale.shape[1]), held, scale, zero, scale.dtype)


def _in_order(words: Tensor) -> Tensor:
    return unpacked(words, 4).view(len(words), -1, 8)[..., _PLACES].flatten(1).T.contiguous()
