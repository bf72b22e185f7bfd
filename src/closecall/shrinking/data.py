"""A script's inputs: as literals if they are few, else as raw bytes in a file beside it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from closecall.shrinking import source
from closecall.shrinking.program import memory_order

SUFFIX = ".inputs.bin"
# Elements must start at a multiple of their size, and complex128 is the largest.
_ALIGNMENT = 16
_READER = f"""def stored(offset, dtype, count):
    data = bytearray(Path(__file__).with_suffix("{SUFFIX}").read_bytes())
    return torch.frombuffer(data, dtype=dtype, count=count, offset=offset).clone()

"""


def spelled(tensors: Mapping[str, Tensor], default: torch.dtype, room: int) -> tuple[str, bytes]:
    """The code that sets each input, with `room` characters for numbers, and the file's content."""
    lines, data = {}, bytearray()
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].numel()):
        order = memory_order(tensor)
        dense = tensor.detach().permute(order).contiguous().cpu().resolve_conj().resolve_neg()
        dtype = [] if tensor.dtype in (default, torch.int64, torch.bool) else [tensor.dtype]
        typed, tail = [f"dtype={each}" for each in dtype], ""
        if order != sorted(order):
            tail += f".permute({[order.index(axis) for axis in range(tensor.ndim)]})"
        if tensor.device.type != "cpu":
            tail += f".to({source.literal(tensor.device)})"
        shape, flat = source.literal(list(dense.shape)), dense.reshape(-1)
        reshape = "" if dense.ndim == 1 else f".reshape({shape})"
        if not flat.numel():
            head, arguments = "torch.empty", [shape, f"dtype={tensor.dtype}"]
        elif bool((flat == flat[0]).all()):
            head, arguments = "torch.full", [shape, _numbers(flat[0]), *typed]
        elif flat.numel() <= room and len(text := _numbers(flat)) <= room:
            head, arguments, room = "torch.tensor", [text, *typed], room - len(text)
            tail = reshape + tail
        else:
            data += bytes(-len(data) % _ALIGNMENT)
            head, arguments = "stored", [str(len(data)), str(tensor.dtype), str(flat.numel())]
            tail = reshape + tail
            data += flat.view(torch.uint8).numpy().tobytes()
        lines[name] = source.call(f"{name} = {head}", arguments, tail)
    return "\n".join([*([_READER] if data else []), *map(lines.__getitem__, tensors)]), bytes(data)


def _numbers(tensor: Tensor) -> str:
    def shortest(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shortest, value))
        if not isinstance(value, float) or not math.isfinite(value):
            return value
        forms = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        return next((f for f in forms if tensor.new_tensor(f).item() == value), value)

    return source.literal(shortest(tensor.tolist()))
