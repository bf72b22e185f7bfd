"""Large buffers of closecall's own, which cost less to fill than torch's."""

import math
import mmap
import sys

import numpy as np
import torch
from torch import Tensor

from closecall.host import free_memory

# From this size up NumPy asks Linux for huge pages. Torch does not, and the page faults of a fresh
# buffer then take six times as long as filling it.
_HUGE_PAGES_FROM = 2**22
_ALIGNMENT = 64


def empty_like(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Dense, with its axes in the same order. Its storage cannot be resized."""
    if not _gains(like, dtype):
        return torch.empty_like(like, dtype=dtype)
    size = like.numel() * dtype.itemsize
    free_memory.require(size)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    flat = torch.frombuffer(room[start : start + size], dtype=dtype)
    return flat.as_strided(like.shape, torch.empty_like(like, device="meta").stride())


def copy_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if not _gains(tensor, dtype or tensor.dtype):
        return tensor.clone() if dtype is None else tensor.to(dtype, copy=True)
    return empty_like(tensor, dtype or tensor.dtype).copy_(tensor.detach())


def sparse_zeros(*shape: int) -> Tensor:
    """Float64 zeros, of which only the pages that are written to take up memory."""
    size = 8 * math.prod(shape)
    if size < _HUGE_PAGES_FROM or sys.platform == "win32":
        return torch.zeros(shape, dtype=torch.float64, device="cpu")
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=torch.float64).view(shape)


def _gains(like: Tensor, dtype: torch.dtype) -> bool:
    return (
        like.numel() * dtype.itemsize >= _HUGE_PAGES_FROM
        and type(like) in (Tensor, torch.nn.Parameter)
        and like.is_cpu
        and like.layout is torch.strided
        and not (like.is_quantized or like.is_nested)
    )
