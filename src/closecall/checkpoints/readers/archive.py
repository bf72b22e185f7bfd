"""The members of a zip archive, as views of the file wherever they are stored uncompressed."""

import io
import struct
import zipfile
import zlib
from typing import IO, Any, cast

from closecall.checkpoints.readers.contents import Unreadable
from closecall.checkpoints.readers.raw import span

_LOCAL_HEADER = struct.Struct("<4s22xHH")
ZIP_MAGIC = b"PK\x03\x04"


class Reader(io.RawIOBase):
    """A file object over memory. `io.BytesIO` would copy all of it."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._data))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        piece = self._data[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)


def open_memory(data: memoryview) -> IO[bytes]:
    return cast(IO[bytes], io.BufferedReader(Reader(data)))


class Archive:
    def __init__(self, data: memoryview) -> None:
        truncated = Unreadable(
            "it is truncated or damaged: it starts as a zip archive, but the directory "
            "at its end is missing"
        )
        try:
            self._zip = zipfile.ZipFile(open_memory(data))
        except zipfile.BadZipFile:
            raise truncated from None
        # Without its own directory, zipfile finds that of an archive inside it, as a .pt2 has.
        if min((info.header_offset for info in self._zip.infolist()), default=None) != 0:
            raise truncated
        self._data = data
        self.members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        # torch puts everything in one folder, named after the file as it was first saved.
        first = next(iter(self.members), "").partition("/")[0] + "/"
        self._root = first if all(name.startswith(first) for name in self.members) else ""
        self.names = [name.removeprefix(self._root) for name in self.members]

    def __contains__(self, name: str) -> bool:
        return self._root + name in self.members

    def read(self, name: str) -> memoryview:
        if name not in self:
            raise Unreadable(f"it is damaged: the archive lacks its member {name}")
        return self.read_member(self.members[self._root + name])

    def read_checked(self, name: str) -> memoryview:
        """For members that describe the others. Damaged tensors are left to the comparison."""
        data = self.read(name)
        # torch writes zero when asked to skip checksums.
        if self.members[self._root + name].CRC not in (0, zlib.crc32(data)):
            raise Unreadable(f"it is damaged: its member {name} fails its checksum")
        return data

    def read_member(self, info: zipfile.ZipInfo) -> memoryview:
        if info.compress_type != zipfile.ZIP_STORED:
            return memoryview(self._zip.read(info))
        header = span(self._data, info.header_offset, _LOCAL_HEADER.size, info.filename)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != ZIP_MAGIC:
            raise Unreadable(f"it is damaged: its member {info.filename} is not where it should be")
        start = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
        return span(self._data, start, info.file_size, info.filename)
