"""Which tensors share memory, and whether the two sides agree on that."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.judge.weights.blocks import plain
from closecall.judge.weights.explanation import Explanation


class Extent(NamedTuple):
    """The addresses that a tensor spans."""

    device: str
    start: int
    end: int
    # It uses every byte in between.
    dense: bool


def extent(tensor: Tensor) -> Extent:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    reach = 1 + sum((size - 1) * step for size, step in steps) if tensor.numel() else 0
    start = tensor.data_ptr()
    end = start + reach * tensor.element_size()
    return Extent(str(tensor.device), start, end, reach <= tensor.numel())


def storages(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """The names, grouped by the storage that they view."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.numel():
            groups[tensor.device, tensor.untyped_storage().data_ptr()].append(name)
    return list(groups.values())


def owners(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Name -> the tensor that it is tied to, or is a part of. Writing to one changes the other."""
    extents = {name: extent(tensor) for name, tensor in tensors.items() if tensor.numel()}
    found: dict[str, str] = {}
    owner, outer = "", Extent("", 0, 0, False)
    for name in sorted(extents, key=lambda name: (*extents[name][:2], -extents[name].end)):
        own = extents[name]
        if outer == own or (outer.dense and outer.device == own.device and own.end <= outer.end):
            found[name] = owner
        else:
            owner, outer = name, own
    return found


def explain_ties(
    reference: Mapping[str, Tensor], candidate: Mapping[str, Tensor]
) -> Iterator[tuple[str, Explanation]]:
    """Both sides hold the same names."""
    before, after = owners(reference), owners(candidate)
    for name, owner in before.items():
        if after.get(name, name) != after.get(owner, owner):
            whole = extent(reference[name]) == extent(reference[owner])
            advice = "Tie them again after loading, or training will move them apart."
            rest = f": it no longer shares memory with {owner}"
            yield name, Explanation("tie lost" if whole else "aliasing lost", rest, advice=advice)
    for name, owner in after.items():
        if before.get(name, name) != before.get(owner, owner):
            yield name, Explanation("newly tied", f": it shares memory with {owner}")


def tied_names(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Groups of names for one and the same tensor."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        data = plain(tensor) if tensor.layout == torch.strided else None
        # Gathered or dequantised values lie in memory of their own.
        if data is not None and data.numel() and data.data_ptr() == tensor.data_ptr():
            groups[tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()].append(name)
    return [names for names in groups.values() if len(names) > 1]
