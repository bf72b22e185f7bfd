"""Telling whether a storage's bytes have changed, without keeping a copy of them."""

import ctypes
import sys

import torch
import xxhash
from torch import Tensor, UntypedStorage

from closecall.types import devices

# A prime, so that elements which change places land in other columns, whatever the tensor's shape.
_COLUMNS = 1021
_ROWS_AT_A_TIME = 2**14
# One type for every length. To make a type takes longer than to hash a small tensor.
_BYTES = ctypes.c_char * sys.maxsize


def checksum(tensor: Tensor) -> int | Tensor:
    """Of its whole storage. That of an accelerator stays there, so that the host need not wait."""
    storage = tensor.untyped_storage()
    return _column_sums(storage) if devices.is_accelerator(tensor) else host_checksum(storage)


def host_checksum(storage: UntypedStorage) -> int:
    # Sharded and freed storages have no memory.
    return xxhash.xxh3_64_intdigest(memory_of(storage)) if storage.data_ptr() else 0


def memory_of(storage: UntypedStorage) -> memoryview:
    """Not through `Tensor.numpy`, which would forbid the program ever to resize the storage."""
    return memoryview(_BYTES.from_address(storage.data_ptr()))[: storage.nbytes()]


def _column_sums(storage: UntypedStorage) -> Tensor:
    dtype = torch.uint8 if storage.nbytes() % 4 else torch.int32
    words = torch.empty(0, dtype=dtype, device=storage.device)
    words.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))
    rest = len(words) % _COLUMNS
    rows = words[rest:].view(-1, _COLUMNS).split(_ROWS_AT_A_TIME)
    sums = torch.stack([block.sum(0) for block in rows]).sum(0)
    return torch.cat([words[:rest], sums])
