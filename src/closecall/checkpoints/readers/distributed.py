"""Folders that `torch.distributed.checkpoint` wrote, read without a process group."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from closecall.checkpoints.readers.archive import Archive, open_memory
from closecall.checkpoints.readers.contents import Contents, Format, Unreadable
from closecall.checkpoints.readers.nests import Walk
from closecall.checkpoints.readers.raw import Source, beside, map_file, span
from closecall.checkpoints.readers.torch_save import load_archive
from closecall.checkpoints.readers.unpickle import Unpickler


def read_distributed(source: Source) -> Contents:
    """`source` is the .metadata file. Each chunk that it lists is a small torch.save archive."""
    metadata = Unpickler(open_memory(source.data), lenient=source.lenient).load().state
    places = {
        (index.state["fqn"], index.state.get("offset")): place.state
        for index, place in metadata["storage_data"].items()
    }
    files: dict[Path, memoryview] = {}

    def load(name: str, offsets: tuple[int, ...] | None) -> Any:
        place = places[name, offsets]
        if place.get("transform_descriptors"):
            raise Unreadable(
                "its chunks are compressed or encrypted", "Save it without extensions."
            )
        path = beside(source.path, place["relative_path"], "shard")
        if path not in files:
            files[path] = map_file(path)
        data = span(files[path], place["offset"], place["length"], f"{name} in {path.name}")
        return load_archive(Archive(data), source.lenient)

    walk = Walk(Contents(Format.DISTRIBUTED))
    nesting = metadata.get("planner_data") or {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.name.endswith("BytesStorageMetadata"):
            value = load(name, None)
        else:
            corners = [chunk.state["offsets"] for chunk in entry.state["chunks"]]
            value = _assemble(name, entry.state["size"], {at: load(name, at) for at in corners})
        walk.visit(value, tuple(map(str, nesting.get(name, (name,)))))
    return walk.contents


def _assemble(name: str, shape: tuple[int, ...], chunks: dict[tuple[int, ...], Tensor]) -> Tensor:
    stored = sum(chunk.numel() for chunk in chunks.values())
    if stored != math.prod(shape):
        raise Unreadable(
            f"the chunks of {name} hold {stored:,} of its {math.prod(shape):,} elements",
            "Check that every rank finished saving.",
        )
    first = next(iter(chunks.values()), torch.empty(shape if not stored else 0, device="cpu"))
    if first.shape == shape:
        return first
    whole = first.new_zeros(shape)
    for corner, chunk in chunks.items():
        box = tuple(slice(at, at + size) for at, size in zip(corner, chunk.shape, strict=True))
        whole[box] = chunk
    return whole
