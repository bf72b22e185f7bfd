"""What `flax.serialization.to_bytes` writes: msgpack, with arrays as extension types.

msgpack reads it without Flax, which would need JAX.
"""

import re
from typing import Any

import torch

from closecall.checkpoints.readers.contents import Contents, Unreadable
from closecall.checkpoints.readers.raw import dtype_named, elements
from closecall.checkpoints.readers.source import Format, Source, optional_import
from closecall.checkpoints.readers.walk import contents_of

# A map that is not empty, and then its first key, a string.
_START = re.compile(rb"([\x81-\x8f]|\xde..|\xdf....)[\xa0-\xbf\xd9]", re.DOTALL)
# The extension types in flax/serialization.py.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3


def _read(source: Source) -> Contents:
    msgpack = optional_import("msgpack", "flax")

    def extension(code: int, data: bytes) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            raise Unreadable(f"it holds msgpack extension type {code}, which Flax does not write")
        shape, dtype, stored = msgpack.unpackb(data)
        return elements(memoryview(stored), dtype_named(dtype)).view(shape)

    tree = msgpack.unpackb(source.data, ext_hook=extension, object_hook=_join_chunks)
    return contents_of(tree, in_file=True)


def _join_chunks(entry: dict[str, Any]) -> Any:
    """Flax cuts arrays above 1 GiB into chunks, and stores lists as maps from each index."""
    if "__msgpack_chunked_array__" not in entry:
        return entry
    shape, chunks = (
        [entry[key][str(index)] for index in range(len(entry[key]))] for key in ("shape", "chunks")
    )
    return torch.cat(chunks).view(shape)


FLAX = Format("Flax msgpack", (".msgpack",), lambda source: bool(_START.match(source.head)), _read)
