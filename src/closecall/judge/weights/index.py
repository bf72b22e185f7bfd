"""Finding a tensor among many by its values, in time that does not grow with their number."""

import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from typing import Generic, TypeVar

import torch
from torch import Tensor

from closecall.judge.weights.blocks import bits, pieces, shared_dtype

Name = TypeVar("Name", bound=Hashable)

# Constant tensors have thousands of equals. Trying them all would take quadratic time.
_MATCHES_TRIED = 16


def digest(tensor: Tensor, via: torch.dtype) -> int:
    value = 0
    for piece in pieces(tensor):
        value = zlib.crc32(bits(piece.cpu().to(via)).reshape(-1).contiguous().numpy().data, value)
    return value


class Index(Generic[Name]):
    """Matches ignore shape and casts, and may be false: the caller confirms them."""

    def __init__(self, tensors: Mapping[Name, Tensor]) -> None:
        self._tensors = tensors
        self._by_size: dict[int, dict[torch.dtype, list[Name]]] = defaultdict(dict)
        for name, tensor in tensors.items():
            self._by_size[tensor.numel()].setdefault(tensor.dtype, []).append(name)
        self._tables: dict[object, dict[int, OrderedDict[Name, None]]] = {}
        self._buckets: dict[Name, list[OrderedDict[Name, None]]] = defaultdict(list)
        self._removed: set[Name] = set()

    def find(self, tensor: Tensor) -> list[Name]:
        return list(islice(self._matches(tensor), _MATCHES_TRIED))

    def remove(self, name: Name) -> None:
        self._removed.add(name)
        for bucket in self._buckets.pop(name, ()):
            del bucket[name]

    def _matches(self, tensor: Tensor) -> Iterator[Name]:
        for dtype, names in self._by_size.get(tensor.numel(), {}).items():
            via = shared_dtype(dtype, tensor.dtype)
            # Only tensors of a size that someone asks for are ever read.
            if (key := (tensor.numel(), dtype, via)) not in self._tables:
                table: dict[int, OrderedDict[Name, None]] = defaultdict(OrderedDict)
                self._tables[key] = table
                for name in names:
                    if name not in self._removed:
                        bucket = table[digest(self._tensors[name], via)]
                        bucket[name] = None
                        self._buckets[name].append(bucket)
            yield from self._tables[key].get(digest(tensor, via), ())
