"""The GPTQ layout: codes packed along the input channels, and zero points along the outputs."""

import functools

import torch

from closecall.quantisation.codes import integers
from closecall.quantisation.grid import Quantised
from closecall.quantisation.layouts.stored import Entries, Settings, Stored
from closecall.quantisation.packed import from_codes, unpacked
from closecall.types.errors import Error

_PARTS = "qweight", "qzeros", "scales", "g_idx"


def find(entries: Entries, settings: Settings) -> Stored | None:
    if not entries.keys() >= set(_PARTS[:3]):
        return None
    version = settings.get("checkpoint_format", settings.get("format", "gptq"))
    return Stored("GPTQ", functools.partial(_read, entries, version), _PARTS)


def _read(entries: Entries, version: str, shape: torch.Size) -> Quantised:
    scale = entries["scales"].T
    bits = 32 * entries["qzeros"].shape[1] // len(scale)
    if version not in ("gptq", "gptq_v2") or bits not in (2, 4, 8):
        raise Error(f"the {bits}-bit {version} layout cannot be read")
    codes, held = integers(bits), unpacked(entries["qweight"].T, bits)
    # The first version stores each zero point less one.
    zero = (unpacked(entries["qzeros"], bits).T + (version == "gptq")) % 2**bits
    size = -(-held.shape[1] // scale.shape[1])
    if (groups := entries.get("g_idx")) is not None:
        scale, zero = scale[:, groups.long()], zero[:, groups.long()]
    return from_codes(codes, (1, size), held + codes.low, scale, zero + codes.low, scale.dtype)
