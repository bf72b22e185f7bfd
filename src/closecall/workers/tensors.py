"""Tensors by value, with their strides, offsets and aliasing: kernels can depend on all three."""

import ctypes
import pickle
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage, nn

from closecall.shadow import private
from closecall.shadow.pytrees import copy_tensors
from closecall.shadow.storage import whole
from closecall.types.errors import Error
from closecall.types.wording import dtype_name


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Of a copy, because `numpy()` leaves a storage unable to be resized for good."""
    try:
        return copy_tensors([tensor])[id(tensor)].numpy(force=True)
    except (TypeError, RuntimeError) as error:
        kind = dtype_name(tensor.dtype) if tensor.layout is torch.strided else tensor.layout
        raise Error(
            f'NumPy cannot hold a {kind} tensor. Convert it first, or use arrays="torch".'
        ) from error


def reduce(value: Tensor | UntypedStorage) -> Any:
    """For pickle, which packs a storage once however many tensors share it."""
    if isinstance(value, UntypedStorage):
        return _storage, (_memory_of(whole(value, torch.uint8).cpu()), value.device)
    if type(value) not in (Tensor, nn.Parameter) or not private.has_storage(value):
        return NotImplemented
    layout = value.untyped_storage(), value.storage_offset(), tuple(value.shape), value.stride()
    role = "parameter" if isinstance(value, nn.Parameter) else "leaf" if value.is_leaf else "result"
    lazy_bits = value.is_conj(), value.is_neg()
    return _tensor, (layout, value.dtype, lazy_bits, value.requires_grad, role)


def _memory_of(octets: Tensor) -> pickle.PickleBuffer:
    window = (ctypes.c_ubyte * len(octets)).from_address(octets.data_ptr())
    # The window keeps its memory alive.
    vars(window)["owner"] = octets
    return pickle.PickleBuffer(window)


def _storage(memory: bytearray, device: torch.device) -> UntypedStorage:
    if device.type != "cpu":
        backend = getattr(torch, device.type, None)
        if backend is None or (device.index or 0) >= backend.device_count():
            device = torch.device("cpu")
    # A copy in torch's own memory is aligned as the original was.
    values = torch.empty(len(memory), dtype=torch.uint8, device=device)
    if memory:
        values.copy_(torch.frombuffer(memory, dtype=torch.uint8))
    return values.untyped_storage()


def _tensor(
    layout: tuple[UntypedStorage, int, tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    lazy_bits: tuple[bool, bool],
    requires_grad: bool,
    role: str,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=layout[0].device).set_(*layout)
    conjugated, negated = lazy_bits
    tensor = tensor.conj() if conjugated else tensor
    tensor = (torch._neg_view(tensor) if negated else tensor).detach()
    if role == "parameter":
        return nn.Parameter(tensor, requires_grad)
    tensor.requires_grad_(requires_grad)
    # Autograd lets a side write to an input only if that is no leaf.
    with torch.enable_grad():
        return tensor[...] if role == "result" else tensor
