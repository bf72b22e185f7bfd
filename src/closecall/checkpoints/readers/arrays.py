"""Formats that are a header and raw elements: safetensors, .npy and .npz."""

import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from closecall.checkpoints.readers.archive import Archive, open_memory
from closecall.checkpoints.readers.contents import (
    Contents,
    Format,
    NeedsTrust,
    Unreadable,
    natural_order,
)
from closecall.checkpoints.readers.nests import contents_of
from closecall.checkpoints.readers.raw import dtype_named, elements, parse_json, span
from closecall.checkpoints.readers.unpickle import Unpickler

LENGTH_BYTES = 8
# The limit that the safetensors library sets.
_MAX_HEADER_BYTES = 100_000_000
_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_safetensors(data: memoryview) -> Contents:
    """Parsed here because the library maps files writable, which counts as heap."""
    length = int.from_bytes(data[:LENGTH_BYTES], "little")
    text = span(data, LENGTH_BYTES, length, "its header")
    if length > _MAX_HEADER_BYTES:
        raise Unreadable(f"it is damaged: its header claims {length:,} bytes")
    header = parse_json(text, "its header", object_pairs_hook=_without_repeats)
    header.pop("__metadata__", None)
    contents = Contents(Format.SAFETENSORS)
    start = used = LENGTH_BYTES + length
    for name in sorted(header, key=natural_order):
        entry = header[name]
        dtype = dtype_named(_SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"]))
        shape, (first, last) = entry["shape"], entry["data_offsets"]
        if entry["dtype"] == "F4":
            shape[-1] //= 2
        needed = math.prod(shape) * dtype.itemsize
        if first < 0 or last - first != needed:
            raise Unreadable(
                f"it is damaged: its header claims {needed:,} bytes for the shape of {name}, "
                f"and gives it bytes {first:,} to {last:,}"
            )
        contents.add((name,), elements(span(data, start + first, needed, name), dtype).view(shape))
        used = max(used, start + last)
    spans = sorted(entry["data_offsets"] for entry in header.values())
    if used != len(data) or [0, *(end for _, end in spans)][:-1] != [first for first, _ in spans]:
        raise Unreadable("it is damaged: its tensors overlap, or leave bytes unaccounted for")
    return contents


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        raise Unreadable("it is damaged: its header gives one name twice")
    return entries


def read_npy(data: memoryview, lenient: bool) -> Contents:
    return contents_of(_array(data, lenient), Format.NUMPY)


def read_npz(archive: Archive, lenient: bool) -> Contents:
    arrays = {
        name.removesuffix(".npy"): _array(archive.read_member(info), lenient)
        for name, info in archive.members.items()
    }
    return contents_of(arrays, Format.NUMPY)


def _array(data: memoryview, lenient: bool) -> Any:
    file = open_memory(data)
    old = npy.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        if not lenient:
            raise NeedsTrust("array of Python objects")
        objects = Unpickler(file, lenient=True).load().state[-1]
        return objects if shape else objects[0]
    if dtype.kind == "V" and not dtype.names:
        raise Unreadable(
            f"it holds {dtype.itemsize}-byte elements of no stated dtype, as NumPy saves bfloat16",
            "Save them as float32, or with safetensors.",
        )
    stored = span(data, file.tell(), math.prod(shape) * dtype.itemsize, "the array")
    return np.frombuffer(stored, dtype).reshape(shape, order="F" if fortran else "C")
