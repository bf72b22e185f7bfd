"""What `torch.save` writes: the zip format, the older stream format, and plain pickles."""

import pickle
from typing import Any

import torch

from closecall.checkpoints.readers.archive import Archive, open_memory
from closecall.checkpoints.readers.contents import Contents, Unreadable
from closecall.checkpoints.readers.raw import span
from closecall.checkpoints.readers.rebuild import REBUILDERS, Storage
from closecall.checkpoints.readers.source import Format, Source
from closecall.checkpoints.readers.unpickle import Unpickler
from closecall.checkpoints.readers.walk import contents_of

# The first pickle of the stream format holds this number.
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# In that format each storage follows its element count.
_COUNT_BYTES = 8


def load_archive(archive: Archive, name: str = "data") -> Any:
    if "byteorder" in archive and bytes(archive.read("byteorder")) == b"big":
        raise Unreadable("it is big-endian", "Load it with torch.load and save it again here.")
    storages: dict[str, Storage] = {}

    def storage(described: tuple[Any, ...]) -> Storage:
        _, dtype, key, _device, _count = described
        if key not in storages:
            storages[key] = Storage(archive.read(f"{name}/{key}"), dtype)
        return storages[key]

    file = open_memory(archive.read_checked(f"{name}.pkl"))
    return Unpickler(file, storage=storage).load()


def load_stream(data: memoryview) -> Any:
    """Storages follow the pickle, so a first pass finds them and a second makes the tensors."""
    file = open_memory(data)
    _magic, _version, system = (Unpickler(file).load() for _ in range(3))
    if not system["little_endian"]:
        raise Unreadable("it is big-endian", "Load it with torch.load and save it again here.")
    start = file.tell()
    dtypes: dict[str, Any] = {}

    def note_dtype(described: tuple[Any, ...]) -> None:
        if described[0] == "storage":
            dtypes[described[2]] = described[1]

    idle = dict.fromkeys(REBUILDERS, lambda *_: None)
    Unpickler(file, storage=note_dtype, rebuilders=idle).load()
    keys = Unpickler(file).load()
    position = file.tell()
    storages = {}
    for key in keys:
        count = int.from_bytes(span(data, position, _COUNT_BYTES, "a storage"), "little")
        stored = span(data, position + _COUNT_BYTES, count * dtypes[key].itemsize, "a storage")
        storages[key] = Storage(stored, dtypes[key])
        position += _COUNT_BYTES + len(stored)

    def storage(described: tuple[Any, ...]) -> Any:
        if described[0] == "module":
            return described[1]
        _, dtype, key, _device, _count, view = described
        if view is None:
            return storages[key]
        _, offset, count = view
        size = dtype.itemsize
        return Storage(span(storages[key].data, offset * size, count * size, "a view"), dtype)

    file.seek(start)
    return Unpickler(file, storage=storage).load()


def load_pickle(data: memoryview) -> Any:
    """`pickle.dump` stores each storage as a small file of the stream format."""
    nested = {"torch.storage._load_from_bytes": lambda inner: load_stream(memoryview(inner))}
    return Unpickler(open_memory(data), rebuilders=REBUILDERS | nested).load()


def _is_pickle(source: Source) -> bool:
    return source.head[:1] == pickle.PROTO and source.head[1:2] in (b"\2", b"\3", b"\4", b"\5")


def _contents(value: Any, source: Source, *, by_torch: bool) -> Contents:
    """With `trust`, the file's own code rebuilds the objects that are placeholders in `value`."""
    contents = contents_of(value, in_file=True)
    if source.trust and contents.has_placeholders:
        try:
            with source.path.open("rb") as file:
                if by_torch:
                    value = torch.load(file, map_location="cpu", weights_only=False)
                else:
                    value = pickle.load(file)
            contents = contents_of(value, in_file=True)
        except Exception as error:
            contents.notes.append(
                f"The objects in {source.path} could not be rebuilt "
                f"({type(error).__name__}: {error}), so their tensors were read as stored."
            )
    contents.keeps_ties = by_torch
    return contents


ZIP = Format(
    "torch.save",
    (".pt", ".pth", ".bin", ".ckpt"),
    lambda source: "data.pkl" in source.members,
    lambda source: _contents(load_archive(source.archive), source, by_torch=True),
)
STREAM = Format(
    "torch.save",
    (),
    lambda source: _is_pickle(source) and _STREAM_MAGIC in source.head[:32],
    lambda source: _contents(load_stream(source.data), source, by_torch=True),
)
PICKLE = Format(
    "pickle",
    (),
    _is_pickle,
    lambda source: _contents(load_pickle(source.data), source, by_torch=False),
)
