"""Telling a file's format from its content, and reading it."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from closecall.checkpoints.readers import arrays, programs, torch_save
from closecall.checkpoints.readers.archive import ZIP_MAGIC, Archive, open_memory
from closecall.checkpoints.readers.contents import Contents, Format, NeedsTrust, Unreadable
from closecall.checkpoints.readers.distributed import read_distributed
from closecall.checkpoints.readers.nests import contents_of
from closecall.checkpoints.readers.onnx_model import read_onnx
from closecall.checkpoints.readers.raw import Source, map_file
from closecall.types.errors import Error

# Enough to hold every signature below.
HEAD_BYTES = 512

_SUPPORTED = (
    "closecall reads torch.save, TorchScript, torch.export, safetensors, ONNX and NumPy files, "
    "and Hugging Face and distributed checkpoint folders."
)
_UNPACK = "Unpack it first."
_CONVERT = "Convert it to safetensors first."
_FOREIGN = {
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run: git lfs pull"),
    b"/annex/objects/": ("a git-annex pointer, not the data", "Run: git annex get"),
    b"<!doctype html": ("a web page, as a failed download leaves", "Download it again."),
    b"<html": ("a web page, as a failed download leaves", "Download it again."),
    b"\x1f\x8b": ("compressed with gzip", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", _UNPACK),
    b"\xfd7zxz": ("compressed with xz", _UNPACK),
    b"\x89hdf": ("an HDF5 file", _CONVERT),
    b"gguf": ("a GGUF file", _CONVERT),
}


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong into an error that names the file."""
    try:
        yield
    except Error:
        raise
    except Unreadable as error:
        raise Error(f"Cannot read {name}: {error}") from None
    except OSError as error:
        raise Error(
            f"Cannot read {name}: {error.strerror or error}. Check the path and its permissions."
        ) from error
    except Exception as error:
        # A damaged file can make a parser fail in any way.
        cause = Unreadable(f"it is truncated or damaged ({type(error).__name__}: {error})")
        raise Error(f"Cannot read {name}: {cause}") from error


def read_file(path: Path, trust: bool) -> Contents:
    with reading(path), warnings.catch_warnings():
        # torch warns of read-only buffers, which we never write, and of its older tensor types.
        warnings.simplefilter("ignore", UserWarning)
        data = map_file(path)
        reader = reader_for(bytes(data[:HEAD_BYTES])) or _refuse
        try:
            return reader(Source(path, data))
        except NeedsTrust:
            if not trust:
                raise
        contents = reader(Source(path, data, lenient=True))
        if contents.format not in (Format.TORCH, Format.PICKLE):
            return contents
        try:
            return contents_of(_load_running_code(path, data, contents.format), contents.format)
        except Exception as error:
            contents.notes.append(
                f"The objects in {path} could not be rebuilt ({type(error).__name__}: {error}), "
                "so their tensors were read as stored."
            )
            return contents


def _load_running_code(path: Path, data: memoryview, format: Format) -> object:
    if format is Format.PICKLE:
        return pickle.load(open_memory(data))
    with path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=False)


def reader_for(head: bytes) -> Callable[[Source], Contents] | None:
    if head.startswith(ZIP_MAGIC):
        return _read_zip
    if head.startswith(b"\x93NUMPY"):
        return lambda source: arrays.read_npy(source.data, source.lenient)
    # Before the formats with short signatures, which a header's length can spell by chance.
    if head[arrays.LENGTH_BYTES :].startswith(b"{") and b"\0" in head[: arrays.LENGTH_BYTES]:
        return _read_safetensors
    if head[arrays.LENGTH_BYTES :].startswith(b'{"') and b'"data_offsets"' in head:
        return _read_safetensors
    if head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        if torch_save.STREAM_MAGIC in head[:32]:
            return lambda source: contents_of(
                torch_save.load_stream(source.data, source.lenient), Format.TORCH
            )
        if b"torch.distributed.checkpoint.metadata" in head[:64]:
            return read_distributed
        return lambda source: contents_of(
            torch_save.load_pickle(source.data, source.lenient), Format.PICKLE
        )
    # An ONNX model opens with its first protobuf field, a small version number.
    if head[:1] == b"\x08" and b"\x01" <= head[1:2] < b"\x20":
        return read_onnx
    return None


def _read_safetensors(source: Source) -> Contents:
    return arrays.read_safetensors(source.data)


def _read_zip(source: Source) -> Contents:
    archive = Archive(source.data)
    if programs.is_export(archive):
        return programs.read_export(archive, source.lenient)
    if "constants.pkl" in archive:
        return programs.read_torchscript(archive, source.lenient)
    if "data.pkl" in archive:
        return contents_of(torch_save.load_archive(archive, source.lenient), Format.TORCH)
    if all(name.endswith(".npy") for name in archive.names):
        return arrays.read_npz(archive, source.lenient)
    raise Unreadable("it is a zip archive of other files", f"{_UNPACK} {_SUPPORTED}")


def _refuse(source: Source) -> Contents:
    head = bytes(source.data[:HEAD_BYTES])
    if not head:
        raise Unreadable("it is empty")
    if not any(head):
        raise Unreadable("it starts with nothing but zeros, as an interrupted write leaves")
    for signature, (what, way_out) in _FOREIGN.items():
        if head.lstrip().lower().startswith(signature):
            raise Unreadable(f"it is {what}", way_out)
    if head[257:262] == b"ustar":
        raise Unreadable("it is a tar archive", _UNPACK)
    raise Unreadable(f"it is in no known format: it starts with {head[:16]!r}", _SUPPORTED)
