""".npy and .npz files. NumPy reads them, except for pickled objects, which it would run."""

from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from closecall.checkpoints.readers.archive import open_memory
from closecall.checkpoints.readers.contents import Contents
from closecall.checkpoints.readers.raw import MAP_FROM_BYTES
from closecall.checkpoints.readers.source import Format, Source
from closecall.checkpoints.readers.torch_files import load_pickle
from closecall.checkpoints.readers.walk import contents_of


def _skip_to_objects(file: IO[bytes]) -> bool:
    """Whether the array holds Python objects. Their pickle follows the header."""
    old = npy.read_magic(file) == (1, 0)
    _, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    return dtype.hasobject


def _objects(file: IO[bytes]) -> Any:
    return load_pickle(memoryview(file.read()))


def _read_npy(source: Source) -> Contents:
    if _skip_to_objects(file := open_memory(source.data)):
        return contents_of(_objects(file), in_file=True)
    mapped = len(source.data) >= MAP_FROM_BYTES
    return contents_of(np.load(source.path, mmap_mode="r" if mapped else None), in_file=True)


def _read_npz(source: Source) -> Contents:
    arrays = {}
    with np.load(source.path) as archive:
        for member in archive.zip.namelist():
            with archive.zip.open(member) as file:
                array = _objects(file) if _skip_to_objects(file) else archive[member]
            arrays[member.removesuffix(".npy")] = array
    return contents_of(arrays, in_file=True)


def _is_npz(source: Source) -> bool:
    return bool(source.members) and all(name.endswith(".npy") for name in source.members)


NPY = Format("NumPy", (".npy",), lambda source: source.head.startswith(b"\x93NUMPY"), _read_npy)
NPZ = Format("NumPy", (".npz",), _is_npz, _read_npz)
