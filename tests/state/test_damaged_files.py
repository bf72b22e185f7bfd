"""A file that is cut short or has a wrong byte gives a named error, or is read for what it is."""

import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from closecall import Error
from closecall.checkpoints.readers import read_path
from closecall.types.bits import same_bits
from tests.state.models import net
from tests.state.test_folders import onnx_file
from tests.state.test_formats import WRITERS, arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def hdf5(model, path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(arrays(model))


def flax(model, path):
    msgpack = pytest.importorskip("msgpack")
    tree = {
        name: msgpack.ExtType(1, msgpack.packb((array.shape, array.dtype.name, array.tobytes())))
        for name, array in arrays(model).items()
    }
    path.write_bytes(msgpack.packb(tree))


def npy(model, path):
    np.save(file := io.BytesIO(), arrays(model)["hidden.weight"])
    path.write_bytes(file.getvalue())


FILES = {
    **{name: WRITERS[name] for name in ("zip", "old trainer", "pickled arrays", "module", "gzip")},
    **{name: WRITERS[name] for name in ("trace", "export", "safetensors", "npz", "distributed")},
    "hdf5": hdf5,
    "flax": flax,
    "npy": npy,
    "onnx": lambda model, path: path.write_bytes(onnx_file(model.hidden.state_dict())),
}


QUICK = ("zip", "safetensors")


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FILES],
)
def saved(request, tmp_path_factory):
    """The checkpoint's path, the file to damage, and the tensors."""
    path = tmp_path_factory.mktemp("saved") / "model.pt2"
    FILES[request.param](net(), path)
    return path, path / ".metadata" if path.is_dir() else path, read_path(path).tensors


@contextlib.contextmanager
def changed(file, change):
    data = file.read_bytes()
    file.write_bytes(change(data))
    try:
        yield
    finally:
        file.write_bytes(data)


@seeded
@given(st.integers(1, 200) | st.integers(1, 2**16))
def test_a_truncated_file_is_refused(saved, lost):
    path, file, _ = saved
    with (
        changed(file, lambda data: data[: -(lost % len(data) or 1)]),
        pytest.raises(Error) as caught,
    ):
        read_path(path)
    assert str(path) in str(caught.value)


@seeded
@given(st.integers(-300, 1500), st.integers(1, 255))
def test_a_wrong_byte_is_refused_or_spoils_one_tensor_at_most(saved, at, flipped):
    path, file, original = saved

    def flip(data):
        data = bytearray(data)
        data[at % len(data)] ^= flipped
        return data

    with changed(file, flip):
        try:
            read = read_path(path).tensors
        except Error as error:
            assert str(path) in str(error)  # noqa: PT017
            return
    spoiled = [
        keys for keys in original if keys in read and not same_bits(original[keys], read[keys])
    ]
    # Tied tensors share their bytes.
    assert len({original[keys].data_ptr() for keys in spoiled}) <= 1


@pytest.mark.slow
def test_a_pt2_without_its_end_is_not_taken_for_the_archive_inside_it(tmp_path):
    WRITERS["export"](net(), path := tmp_path / "model.pt2")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(Error, match="truncated"):
        read_path(path)
