"""Folders that `torch.distributed.checkpoint` wrote, read without a process group.

torch's own reader is not used, because it unpickles the metadata and so runs its code.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from closecall.checkpoints.readers.archive import ZIP_MAGIC, Archive, open_memory
from closecall.checkpoints.readers.contents import Contents, Keys, Unreadable, natural_order
from closecall.checkpoints.readers.raw import beside, map_file, span
from closecall.checkpoints.readers.safetensors_files import SAFETENSORS
from closecall.checkpoints.readers.source import Format, Source
from closecall.checkpoints.readers.torch_files import load_archive
from closecall.checkpoints.readers.unpickle import Unpickler
from closecall.checkpoints.readers.walk import Walk
from closecall.types.bits import same_bits

# With use_collectives=False each rank writes its own metadata, such as __0.metadata.
_METADATA = re.compile(r"(?:__([0-9]+))?\.metadata")
_DATA = re.compile(r"__([0-9]+)_[0-9]+\.distcp")
# What each rank writes through HuggingFaceStorageWriter(save_distributed=True).
_RANK_FILE = re.compile(r"shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors")

# Where a chunk starts in its tensor.
Corner = tuple[int, ...]


def is_distributed(path: Path) -> bool:
    """Whether the file is a part of a distributed checkpoint."""
    return any(pattern.fullmatch(path.name) for pattern in (_METADATA, _DATA, _RANK_FILE))


def read_distributed(folder: Path) -> Contents:
    names = sorted((path.name for path in folder.iterdir()), key=natural_order)
    pieces = _Pieces()
    for name in filter(_RANK_FILE.fullmatch, names):
        pieces.add_rank_file(folder / name)
    for name in _metadata_names(names):
        pieces.add_metadata(folder / name)
    return pieces.assembled()


def _metadata_names(names: list[str]) -> list[str]:
    if ".metadata" in names:
        return [".metadata"]
    matches = (pattern.fullmatch(name) for name in names for pattern in (_METADATA, _DATA))
    ranks = sorted({int(match[1]) for match in matches if match})
    wanted = [f"__{rank}.metadata" for rank in range(len(ranks))]
    if absent := [name for name in wanted if name not in names]:
        name = ".metadata" if absent == wanted else absent[0]
        raise Unreadable(f"its {name} file is missing", "Copy every file, hidden ones too.")
    return wanted


class _Pieces:
    """What the ranks saved, gathered by name."""

    def __init__(self) -> None:
        self._keys: dict[str, Keys] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, dict[Corner, Tensor]] = defaultdict(dict)
        self._objects: dict[str, Any] = {}
        # Ranks that save without collectives each write replicated values, which may disagree.
        self._replicas: dict[Keys, Any] = {}
        self._files: dict[Path, memoryview] = {}
        self._tables: dict[tuple[Path, int], dict[str, Tensor]] = {}

    def add_metadata(self, path: Path) -> None:
        metadata = Unpickler(open_memory(map_file(path))).load().state
        places = {
            (index.state["fqn"], index.state.get("offset")): place.state
            for index, place in metadata["storage_data"].items()
        }
        nesting = metadata.get("planner_data") or {}
        for name, entry in metadata["state_dict_metadata"].items():
            self._keys[name] = tuple(map(str, nesting.get(name, (name,))))
            if entry.name.endswith("BytesStorageMetadata"):
                value = self._load(path, name, places[name, None])
                if repr(self._objects.setdefault(name, value)) != repr(value):
                    self._add_replica(name, value, path)
                continue
            self._shapes[name] = entry.state["size"]
            for corner in (chunk.state["offsets"] for chunk in entry.state["chunks"]):
                self._add_chunk(name, corner, self._load(path, name, places[name, corner]), path)

    def add_rank_file(self, path: Path) -> None:
        with safe_open(path, "numpy") as file:
            places = json.loads(file.metadata()["DCP_SHARDING_INFO"])
        for (name,), chunk in SAFETENSORS.read(Source(path)).tensors.items():
            corner = tuple(places[name]["saved_offsets"])
            self._keys[name] = (name,)
            # These files do not give a tensor's shape, so it ends where its last chunk does.
            ends = [at + size for at, size in zip(corner, chunk.shape, strict=True)]
            self._shapes[name] = tuple(map(max, ends, self._shapes.get(name, ends)))
            self._add_chunk(name, corner, chunk, path)

    def _add_chunk(self, name: str, corner: Corner, chunk: Tensor, path: Path) -> None:
        chunks = self._chunks[name]
        if chunk.numel() and not same_bits(chunks.setdefault(corner, chunk), chunk):
            self._add_replica(name, chunk, path)
        elif not math.prod(self._shapes[name]):
            chunks[corner] = chunk

    def _add_replica(self, name: str, value: Any, path: Path) -> None:
        *outer, last = self._keys[name]
        self._replicas[*outer, f"{last} in {path.name}"] = value

    def _load(self, metadata: Path, name: str, place: dict[str, Any]) -> Any:
        if place.get("transform_descriptors"):
            raise Unreadable(
                "its chunks are compressed or encrypted", "Save it without extensions."
            )
        path, start = beside(metadata, place["relative_path"], "shard"), place["offset"]
        if path not in self._files:
            self._files[path] = map_file(path)
        data = self._files[path]
        if data[start : start + len(ZIP_MAGIC)] == ZIP_MAGIC:
            stored = span(data, start, place["length"], f"{name} in {path.name}")
            return load_archive(Archive(stored))
        # In the safetensors serialisation, one table of all its tensors ends the file.
        if (path, start) not in self._tables:
            self._tables[path, start] = safetensors.torch.load(bytes(data[start:]))
        return self._tables[path, start][name]

    def assembled(self) -> Contents:
        walk = Walk(in_file=True)
        for name, keys in self._keys.items():
            if name in self._objects:
                walk.visit(self._objects[name], keys)
            else:
                walk.visit(_whole(name, self._shapes[name], self._chunks[name]), keys)
        for keys, value in self._replicas.items():
            walk.visit(value, keys)
        walk.contents.format = DISTRIBUTED.name
        return walk.contents


def _whole(name: str, shape: tuple[int, ...], chunks: dict[Corner, Tensor]) -> Tensor:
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


DISTRIBUTED = Format(
    "distributed checkpoint",
    (),
    lambda source: b"torch.distributed.checkpoint.metadata" in source.head[:64],
    lambda source: read_distributed(source.path.parent),
)
