"""The table of formats, and reading one file by it."""

import gzip
import shutil
import tempfile
import warnings
from pathlib import Path

from closecall.checkpoints.readers import (
    distributed,
    flax_files,
    gguf_files,
    keras_files,
    numpy_files,
    onnx_files,
    programs,
    safetensors_files,
    torch_files,
)
from closecall.checkpoints.readers.contents import Contents, Unreadable, reading
from closecall.checkpoints.readers.source import Format, Source


def _read_gzip(source: Source) -> Contents:
    """Unpacked to disk, since it may be larger than memory."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        inner = Source(Path(folder, source.path.stem), source.trust)
        with gzip.open(source.path) as packed, inner.path.open("wb") as unpacked:
            shutil.copyfileobj(packed, unpacked)
        if GZIP.matches(inner):
            raise Unreadable("it is compressed with gzip more than once", _UNPACK)
        return _read(inner)


GZIP = Format("gzip", (), lambda source: source.head.startswith(b"\x1f\x8b\x08"), _read_gzip)

# The first that matches reads the file, so short signatures come last: the length that a
# safetensors file starts with can spell one by chance.
FORMATS = (
    programs.EXPORT,
    programs.TORCHSCRIPT,
    torch_files.ZIP,
    keras_files.KERAS,
    numpy_files.NPZ,
    numpy_files.NPY,
    keras_files.HDF5,
    gguf_files.GGUF,
    safetensors_files.SAFETENSORS,
    torch_files.STREAM,
    distributed.DISTRIBUTED,
    torch_files.PICKLE,
    GZIP,
    flax_files.FLAX,
    onnx_files.ONNX,
)

_UNPACK = "Unpack it first."
_DOWNLOAD = ("a web page, as a failed download leaves", "Download it again.")
# Files that are often taken for checkpoints: how each starts, what it is, and the way out.
_MISTAKES = {
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run: git lfs pull"),
    b"/annex/objects/": ("a git-annex pointer, not the data", "Run: git annex get"),
    b"<!doctype html": _DOWNLOAD,
    b"<html": _DOWNLOAD,
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"\xfd7zxz": ("compressed with xz", _UNPACK),
    b"pk\x03\x04": ("a zip archive of other files", _UNPACK),
}


def format_of(source: Source) -> Format | None:
    return next((format for format in FORMATS if format.matches(source)), None)


def read_file(path: Path, trust: bool) -> Contents:
    with reading(path), warnings.catch_warnings():
        # torch warns of read-only buffers, which we never write, and of its older tensor types.
        warnings.simplefilter("ignore", UserWarning)
        contents = _read(Source(path, trust))
    contents.sources.add(path)
    return contents


def _read(source: Source) -> Contents:
    if not (format := format_of(source)):
        raise _refusal(source.head)
    contents = format.read(source)
    contents.format = format.name
    return contents


def _refusal(head: bytes) -> Unreadable:
    if not head:
        return Unreadable("it is empty")
    if not any(head):
        return Unreadable("it starts with nothing but zeros, as an interrupted write leaves")
    for signature, (what, way_out) in _MISTAKES.items():
        if head.lstrip().lower().startswith(signature):
            return Unreadable(f"it is {what}", way_out)
    if head[257:262] == b"ustar":
        return Unreadable("it is a tar archive", _UNPACK)
    names = ", ".join(dict.fromkeys(format.name for format in FORMATS))
    return Unreadable(
        f"it is in no known format: it starts with {head[:16]!r}", f"closecall reads: {names}."
    )
