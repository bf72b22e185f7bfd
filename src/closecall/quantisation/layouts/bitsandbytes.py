"""The state dicts of bitsandbytes."""

import importlib

import torch

from closecall.quantisation.grid import Quantised
from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.libraries.bitsandbytes import read_eight_bits, read_four_bits

_SETTINGS = "weight.quant_state.bitsandbytes__"
_TENSORS = "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map"


def find(entries: Entries, settings: Settings) -> Stored | None:
    if entries.keys() >= {"weight", "SCB"}:
        parts = "weight", "SCB", "weight_format"
        return Stored(
            "LLM.int8", lambda _: read_eight_bits(entries["weight"], entries["SCB"]), parts
        )
    layout = next((name for name in entries if name.startswith(_SETTINGS)), None)

    def read(shape: torch.Size) -> Quantised:
        library, weight = importlib.import_module("bitsandbytes.functional"), entries["weight"]
        own = {name: tensor for name, tensor in entries.items() if name in (*_TENSORS, layout)}
        return read_four_bits(weight, library.QuantState.from_dict(own, weight.device))

    return Stored(layout, read, ("weight",)) if layout else None
