"""The state dicts of optimum-quanto."""

import functools
import importlib

import torch

from closecall.quantisation.codes import integers, small_float
from closecall.quantisation.grid import PER_ROW, Quantised
from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.libraries.quanto import read_tensor
from closecall.quantisation.packed import from_codes

_PARTS = "weight", "input_scale", "output_scale"


def find(entries: Entries, settings: Settings) -> Stored | None:
    if entries.keys() >= {"weight._data._data", "weight._scale", "weight._shift"}:
        return Stored("quanto, packed", functools.partial(_packed, entries), _PARTS)
    if not entries.keys() >= {"weight._data", "weight._scale"}:
        return Stored("", None, _PARTS[1:]) if entries.keys() >= set(_PARTS[1:]) else None
    held, scale = entries["weight._data"], entries["weight._scale"]

    def read(shape: torch.Size) -> Quantised:
        codes = small_float(held.dtype) if held.is_floating_point() else integers(8)
        return from_codes(codes, PER_ROW, held, scale, torch.zeros_like(scale), scale.dtype)

    return Stored(f"quanto {held.dtype}", read, _PARTS)


def _packed(entries: Entries, shape: torch.Size) -> Quantised:
    library = importlib.import_module("optimum.quanto")
    bits = 8 * entries["weight._data._data"].numel() // shape.numel()
    group = shape.numel() // entries["weight._scale"].numel()
    size = None if group == shape[1:].numel() else group
    stride = torch.empty(shape, device="meta").stride()
    tensor = library.WeightQBitsTensor.load_from_state_dict(
        dict(entries), "weight.", library.qtypes[f"qint{bits}"], 0, size, shape, stride, []
    )
    return read_tensor(tensor)
