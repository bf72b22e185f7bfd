"""The copies from which a side's tensors are put back. Those of a large model lie on disk."""

import mmap
import tempfile
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.host.allocation import copy_of
from closecall.host.checksums import host_checksum, memory_of
from closecall.host.mapped_files import is_fixed, mapped
from closecall.shadow import private
from closecall.shadow.storage import covers_storage, geometry
from closecall.types.bits import CACHED_ELEMENTS, same_bits

# From here up a copy in memory could decide whether two models fit. On disk it is seldom read.
_ON_DISK_FROM = 2**28
# Nothing writes to these copies, so two sides with the same large weight can share one.
_COPIES: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


class Copy(NamedTuple):
    values: Tensor
    # Of the original's storage. With it, the copy need not be read to see that nothing changed.
    checksum: int | None = None

    def equals(self, tensor: Tensor) -> bool:
        """`tensor` is the original."""
        if self.checksum is None or geometry(tensor) != geometry(self.values):
            return same_bits(tensor, self.values)
        return host_checksum(tensor.untyped_storage()) == self.checksum


def copies_of(tensors: Sequence[Tensor]) -> list[Copy]:
    keys = {
        index: (geometry(tensor), host_checksum(tensor.untyped_storage()))
        for index, tensor in enumerate(tensors)
        if _is_large_block(tensor) and not is_fixed(tensor)
    }
    known = {key: copy for key in keys.values() if (copy := _COPIES.get(key)) is not None}
    new = {key: tensors[index] for index, key in keys.items() if key not in known}
    known.update(zip(new, _stored(list(new.values())), strict=True))
    _COPIES.update(known.items())
    return [
        Copy(known[keys[index]], keys[index][1]) if index in keys else Copy(_any_copy(tensor))
        for index, tensor in enumerate(tensors)
    ]


def _is_large_block(tensor: Tensor) -> bool:
    """It has all of its storage in main memory, each element once."""
    return (
        private.has_storage(tensor)
        and tensor.is_cpu
        and tensor.numel() > CACHED_ELEMENTS
        and covers_storage(tensor)
        and not (0 in tensor.stride() or tensor.is_conj() or tensor.is_neg())
    )


def _any_copy(tensor: Tensor) -> Tensor:
    if not private.has_storage(tensor) or tensor.numel() <= CACHED_ELEMENTS:
        return tensor.clone()
    if is_fixed(tensor):
        return tensor
    middle = tuple(length // 2 for length in tensor.shape)
    key = geometry(tensor), tensor.device, tensor[middle].item()
    copy = _COPIES.get(key)
    if copy is None or not same_bits(tensor, copy):
        copy = _COPIES[key] = copy_of(tensor)
    return copy


def _stored(tensors: list[Tensor]) -> list[Tensor]:
    if sum(tensor.nbytes for tensor in tensors) >= _ON_DISK_FROM:
        try:
            return _on_disk(tensors)
        except OSError:
            # The disk is full or read-only. Memory may still do.
            pass
    return list(map(copy_of, tensors))


def _on_disk(tensors: list[Tensor]) -> list[Tensor]:
    """The file has no name, and goes with the last of these tensors."""
    starts = []
    with tempfile.TemporaryFile() as file:
        for tensor in tensors:
            starts.append(file.seek(file.tell() + -file.tell() % mmap.PAGESIZE))
            file.write(memory_of(tensor.untyped_storage()))
        file.flush()
        mapping = mapped(file)
    return [
        torch.frombuffer(mapping, dtype=t.dtype, count=t.numel(), offset=start).as_strided(
            t.shape, t.stride()
        )
        for t, start in zip(tensors, starts, strict=True)
    ]
