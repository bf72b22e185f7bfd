"""Weights whose tensor type says how they are quantised: torchao's, and torch.ao's."""

from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.libraries import torch_ao, torchao
from closecall.quantisation.libraries.found import comes_from

_PACKED = "_packed_params._packed_params"
_RANGE = "scale", "zero_point"


def find(entries: Entries, settings: Settings) -> Stored | None:
    weight = entries.get("weight", entries.get(f"{_PACKED}.0"))
    if weight is None:
        return Stored("", None, _RANGE) if entries.keys() == set(_RANGE) else None
    if comes_from(weight, "torchao"):
        layout = f"{type(weight).__name__} {getattr(weight, 'target_dtype', '')}"
        return Stored(layout, lambda _: torchao.read_tensor(weight), ("weight",))
    if not (weight.is_quantized and "scale" in entries):
        return None
    floats = {"bias": entries[f"{_PACKED}.1"]} if f"{_PACKED}.1" in entries else {}
    parts = "weight", "_packed_params", *_RANGE
    return Stored(str(weight.qscheme()), lambda _: torch_ao.read_tensor(weight), parts, floats)
