"""Bit-for-bit equality of tensors, and the size of block in which large ones are read."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Float64 temporaries of this many elements stay in one core's cache.
CACHED_ELEMENTS = 2**16
# An accelerator wants few, large launches instead.
_LAUNCHED_ELEMENTS = 2**24


def block_length(tensor: Tensor) -> int:
    """How many elements to work on at a time, in place of full-size temporaries."""
    import torch

    return CACHED_ELEMENTS * torch.get_num_threads() if tensor.is_cpu else _LAUNCHED_ELEMENTS


def blocks_of(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same elements of each of these tensors of one shape, a block at a time."""
    first, length = tensors[0], block_length(tensors[0])
    ordered = [in_memory_order(tensor, first) for tensor in tensors]
    for start in range(0, first.numel(), length):
        yield tuple(section(tensor, start, start + length) for tensor in ordered)


def section(tensor: Tensor, start: int, stop: int) -> Tensor:
    """`tensor.reshape(-1)[start:stop]`, without copying the rest of a permuted tensor."""
    import torch

    stop = min(stop, tensor.numel())
    if tensor.ndim < 2 or tensor.is_contiguous() or stop - start == tensor.numel():
        return tensor.reshape(-1)[start:stop]
    row = tensor.numel() // len(tensor)
    first, last = start // row, (stop - 1) // row
    head = section(tensor[first], start - first * row, stop - first * row)
    if first == last:
        return head
    tail = section(tensor[last], 0, stop - last * row)
    return torch.cat([head, tensor[first + 1 : last].reshape(-1), tail])


def as_bits(tensor: Tensor) -> Tensor:
    """As integers, NaN equals itself and zero does not equal minus zero."""
    import torch

    values = tensor.detach().resolve_conj().resolve_neg()
    real = torch.view_as_real(values) if values.is_complex() else values
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return real.view(integers[real.element_size()])


def in_memory_order(tensor: Tensor, like: Tensor) -> Tensor:
    """With its axes in the order in which those of `like` lie in memory."""
    return tensor.permute(sorted(range(like.ndim), key=like.stride, reverse=True))


def same_bits(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if not first.is_contiguous() and first.stride() == second.stride():
        first, second = in_memory_order(first, first), in_memory_order(second, first)
    if _is_plain_memory(first) and _is_plain_memory(second):
        return same_memory(first.data_ptr(), second.data_ptr(), first.nbytes)
    return as_bits(first).equal(as_bits(second).to(first.device))


def _is_plain_memory(tensor: Tensor) -> bool:
    import torch

    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        # Zero tensors and freed storages start at a null pointer.
        and tensor.data_ptr() > int(tensor.storage_offset()) * tensor.element_size()
    )


def same_memory(first: int, second: int, size: int) -> bool:
    """By address. `torch.equal` does not use vector instructions on a CPU."""
    return first == second or not _memcmp()(first, second, size)


@functools.cache
def _memcmp() -> Callable[[int, int, int], int]:
    library = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return signature(("memcmp", library))


def digest(tensor: Tensor) -> bytes:
    """Equal for equal bits, so that results can be told apart without being kept."""
    import torch

    flat = tensor.detach().resolve_conj().resolve_neg().cpu().flatten()
    data = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    made = hashlib.sha256(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    made.update(data.data)
    return made.digest()
