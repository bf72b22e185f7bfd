"""What `torch.save` writes: the zip format, the older stream format, and plain pickles."""

from typing import Any

from closecall.checkpoints.readers.archive import Archive, open_memory
from closecall.checkpoints.readers.contents import Unreadable
from closecall.checkpoints.readers.raw import span
from closecall.checkpoints.readers.rebuild import REBUILDERS, Storage
from closecall.checkpoints.readers.unpickle import Unpickler

# The first pickle of the stream format holds this number.
STREAM_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
# In that format each storage follows its element count.
_COUNT_BYTES = 8


def load_archive(archive: Archive, lenient: bool, name: str = "data") -> Any:
    if "byteorder" in archive and bytes(archive.read("byteorder")) == b"big":
        raise Unreadable("it is big-endian", "Load it with torch.load and save it again here.")
    storages: dict[str, Storage] = {}

    def storage(described: tuple[Any, ...]) -> Storage:
        _, dtype, key, _device, _count = described
        if key not in storages:
            storages[key] = Storage(archive.read(f"{name}/{key}"), dtype)
        return storages[key]

    file = open_memory(archive.read_checked(f"{name}.pkl"))
    return Unpickler(file, lenient=lenient, storage=storage).load()


def load_stream(data: memoryview, lenient: bool) -> Any:
    """Storages follow the pickle, so a first pass finds them and a second makes the tensors."""
    file = open_memory(data)
    _magic, _version, system = (Unpickler(file, lenient=False).load() for _ in range(3))
    if not system["little_endian"]:
        raise Unreadable("it is big-endian", "Load it with torch.load and save it again here.")
    start = file.tell()
    dtypes: dict[str, Any] = {}

    def note_dtype(described: tuple[Any, ...]) -> None:
        if described[0] == "storage":
            dtypes[described[2]] = described[1]

    idle = dict.fromkeys(REBUILDERS, lambda *_: None)
    Unpickler(file, lenient=lenient, storage=note_dtype, rebuilders=idle).load()
    keys = Unpickler(file, lenient=False).load()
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
    return Unpickler(file, lenient=lenient, storage=storage).load()


def load_pickle(data: memoryview, lenient: bool) -> Any:
    """`pickle.dump` stores each storage as a small file of the stream format."""
    nested = {"torch.storage._load_from_bytes": lambda inner: load_stream(memoryview(inner), False)}
    return Unpickler(open_memory(data), lenient=lenient, rebuilders=REBUILDERS | nested).load()
