"""From a file's bytes to tensors, without copying, and with every claimed size checked."""

import json
import math
import mmap
import stat
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from closecall.checkpoints.readers.contents import Unreadable

# A mapping holds a file descriptor, so a folder of many small files must not map them all.
MAP_FROM_BYTES = 2**20
# With a stride of zero, a few bytes can claim more elements than could be compared in hours.
_LARGEST_EXPANSION = 2**31


def map_file(path: Path) -> memoryview:
    """Read-only pages belong to the page cache, so a file may be larger than memory."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Unreadable("it is not a regular file", "Save its content to a file first.")
    if status.st_size < MAP_FROM_BYTES:
        return memoryview(path.read_bytes())
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def beside(path: Path, name: str, role: str) -> Path:
    """A file that `path` refers to. Links are followed: a Hugging Face cache is made of them."""
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise Unreadable(f"its {role} {name} lies outside its folder", "Move it into the folder.")
    if not (path.parent / name).exists():
        raise Unreadable(f"its {role} {name} is missing", f"Put that file in {path.parent}.")
    return path.parent / name


def span(data: memoryview, start: int, length: int, what: str) -> memoryview:
    if start < 0 or length < 0:
        raise Unreadable(f"it is damaged: {what} has a negative size or position")
    if start + length > len(data):
        raise Unreadable(
            f"it is truncated or damaged: {what} should end at byte {start + length:,}, "
            f"but there are only {len(data):,}"
        )
    return data[start : start + length]


def parse_json(data: memoryview, what: str, **options: Any) -> Any:
    try:
        return json.loads(bytes(data), **options)
    except RecursionError:
        raise Unreadable(f"{what} is nested too deeply to be parsed") from None
    except ValueError as error:
        raise Unreadable(f"{what} is not valid JSON ({error})") from None


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Unreadable(
            f"it holds the dtype {name}, which torch {torch.__version__} lacks",
            "Upgrade torch, or save those tensors in another dtype.",
        )
    return dtype


def elements(data: memoryview, dtype: torch.dtype) -> Tensor:
    """A flat tensor over `data`, with a storage of its own."""
    count = len(data) // dtype.itemsize
    if count == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    flat = torch.frombuffer(data, dtype=dtype, count=count)
    if flat.data_ptr() % dtype.itemsize:
        # Kernels may assume that elements are aligned.
        return torch.frombuffer(bytearray(data), dtype=dtype, count=count)
    return flat


def strided(flat: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    if 0 in shape:
        return flat.new_empty(tuple(shape))
    end = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if end > flat.numel():
        raise Unreadable(
            f"it is damaged: a tensor of shape {list(shape)} claims {end:,} elements "
            f"of a storage that holds {flat.numel():,}"
        )
    if math.prod(shape) > max(flat.numel(), _LARGEST_EXPANSION):
        raise Unreadable(
            f"it claims a tensor of shape {list(shape)} from only {flat.numel():,} stored elements",
            "If that is an expanded view, save what it was expanded from.",
        )
    return flat.as_strided(tuple(shape), tuple(strides), offset)
