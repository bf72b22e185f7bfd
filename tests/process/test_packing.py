"""What travels between the processes."""

import pickle

import numpy as np
import pytest
import torch

from closecall.workers.packing import pack, pack_message, unpack_message

GRID = np.arange(24.0).reshape(4, 6)
TENSORS = {
    "transposed": torch.arange(12.0).view(3, 4).T,
    "expanded": torch.arange(3, dtype=torch.bfloat16).expand(2, 3),
    "offset": torch.arange(9)[4::2],
    "empty": torch.empty(0, 3),
    "scalar": torch.tensor(True),
    "conjugated": torch.tensor([1 + 2j]).conj(),
    "negated": torch.tensor([1 + 2j]).conj().imag,
    "parameter": torch.nn.Parameter(torch.ones(2)),
    "result": torch.ones(2, 3, requires_grad=True).T * 2,
}


def in_one_piece(value):
    return pickle.loads(pack(value))


def in_parts(value):
    return unpack_message(list(map(bytearray, pack_message(value))))


@pytest.mark.parametrize("round_trip", [in_one_piece, in_parts])
@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_a_tensor_comes_back_as_it_was(tensor, round_trip):
    def facts(t):
        return type(t), t.dtype, t.stride(), t.storage_offset(), t.requires_grad, t.is_leaf

    copy = round_trip(tensor)
    assert facts(copy) == facts(tensor)
    assert torch.equal(copy, tensor)


@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_tensor_that_was_sent_can_still_be_resized(as_arrays):
    tensor = torch.ones(2)
    pack(tensor, as_arrays=as_arrays)
    assert tensor.untyped_storage().resizable()


def test_a_sparse_tensor_travels():
    assert torch.equal(pickle.loads(pack(torch.eye(3).to_sparse())).to_dense(), torch.eye(3))


@pytest.mark.parametrize(
    "array", [GRID.T, GRID[::-1, 1::2], np.broadcast_to(GRID[0], (2, 6)), GRID[:0], np.array(2)]
)
def test_an_array_keeps_its_strides(array):
    copy = pickle.loads(pack(array))
    assert (copy.dtype, copy.strides) == (array.dtype, array.strides)
    assert np.array_equal(copy, array)


def test_nothing_names_the_modules_that_only_numpy_2_has():
    assert b"numpy._core" not in pack([GRID, np.float32(2), GRID.dtype])


def test_a_lambda_is_not_sent_to_another_version_of_python():
    with pytest.raises(pickle.PicklingError, match="another version of Python"):
        pack(lambda x: x, bytecode=False)
