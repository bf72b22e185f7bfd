"""What unwatched code makes is no constant, and what is a constant keeps the full sharpness."""

import copy
import ctypes
import functools
import io
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from closecall import compare

ALL_SHADOWED = "every op has a float64 shadow"


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def through_a_pointer(ids):
    memory = (ctypes.c_int64 * ids.numel()).from_address(ids.data_ptr())
    return np.array(memory).reshape(ids.shape)


def unnoticed(ids):
    """As an extension reads its operand: by no method that Python can see."""
    with torch._C._DisableTorchDispatch():
        return np.array(torch._C.TensorBase.tolist(ids))


WAYS_OUT = {
    "numpy": lambda ids: ids.numpy(),
    "tolist": lambda ids: np.array(ids.tolist()),
    "items": lambda ids: np.array([int(n) for n in ids]),
    "dlpack": np.from_dlpack,
    "pointer": through_a_pointer,
    "thread": lambda ids: in_a_thread(ids.numpy),
    "unnoticed": unnoticed,
}
WAYS_BACK = {
    "from_numpy": torch.from_numpy,
    "list": lambda array: torch.tensor(array.tolist()),
    "frombuffer": lambda array: torch.frombuffer(array, dtype=torch.float32).view(array.shape),
    "dlpack": torch.from_dlpack,
}


@pytest.mark.parametrize(
    ("out", "back"),
    [*((out, "from_numpy") for out in WAYS_OUT), *(("unnoticed", b) for b in list(WAYS_BACK)[1:])],
)
def test_a_runtime_fed_with_token_ids(out, back):
    model = nn.Sequential(nn.Embedding(100, 32), nn.Linear(32, 100)).requires_grad_(False)
    table, weight, bias = (np.array(p.tolist(), "float32") for p in model.parameters())

    def runtime(bias):
        return lambda ids: WAYS_BACK[back](table[WAYS_OUT[out](ids)] @ weight.T + bias)

    ids = torch.randint(100, (16,))
    faulty, sound = compare(model, runtime(0), ids), compare(model, runtime(bias), ids)
    assert faulty.verdict == "different"
    assert faulty.culprit.module != "0"
    assert sound.passed
    assert ALL_SHADOWED not in f"{faulty}{sound}"


def test_a_fault_in_a_worker_thread():
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).bfloat16()
    port = copy.deepcopy(model)
    port[1] = nn.GELU("tanh")
    x = torch.randn(8, 16).bfloat16()
    report = compare(model, functools.partial(in_a_thread, port), x, backward=False)
    assert not report.passed or report.to_dict()["detection_limit"] > 1e-4
    assert ALL_SHADOWED not in str(report)


@pytest.mark.parametrize("part", [torch.tanh, torch.var, lambda x: x.tanh().numpy()])
def test_a_part_of_the_work_in_a_thread(part):
    def candidate(x):
        return x / 3 + torch.as_tensor(in_a_thread(part, x))

    x = torch.randn(64)
    for reference in (candidate, lambda x: x * (1 / 3) + torch.as_tensor(part(x))):
        report = compare(reference, candidate, x)
        assert report.passed
        assert "no float64 shadow for" in str(report)


def test_a_runtimes_own_buffer_is_no_table():
    buffer, table = np.zeros(16, "float32"), np.random.default_rng(0).random(100, "float32")

    def runtime(ids):
        return torch.from_numpy(np.sin(table[ids.numpy()], out=buffer))

    runtime(ids := torch.randint(100, (16,)))
    report = compare(lambda ids: torch.from_numpy(table)[ids].sin(), runtime, ids)
    assert report.passed
    assert "no float64 shadow for code outside torch" in str(report)


def test_a_side_that_is_given_arrays():
    def candidate(x):
        return torch.from_numpy(np.tanh(x)) / 3 * 3

    report = compare(torch.tanh, candidate, np.random.default_rng(0).random(64, "float32"))
    assert report.passed
    assert ALL_SHADOWED not in str(report)


def test_equal_bits_from_a_raw_write_are_not_the_same_ops():
    def kernel(x):
        y = torch.empty_like(x := x * 2)
        ctypes.memmove(*(t.untyped_storage().data_ptr() for t in (y, x)), x.nbytes)
        return y

    report = compare(kernel, kernel, torch.randn(8))
    assert report.verdict == "identical"
    assert "the same ops" not in str(report)


class Tables:
    """Out of reach of any search, as a library's cache is."""

    tensor = torch.linspace(0.1, 0.9, 16)


ARRAY = np.linspace(0.1, 0.9, 16, dtype="float32")
CONSTANTS = {
    "hidden table": lambda: Tables.tensor,
    "array made before": lambda: torch.from_numpy(ARRAY),
    "literal": lambda: torch.tensor([0.485, 0.456] * 8),
    "scalar": lambda: torch.tensor(768**0.5),
    "mask": lambda: torch.from_numpy(np.tri(16, dtype="float32")),
}


@pytest.mark.parametrize("name", CONSTANTS)
@pytest.mark.parametrize("read", [len, torch.Tensor.tolist, lambda lengths: int(lengths.max())])
def test_a_constant_keeps_the_full_sharpness(name, read):
    def side(scale):
        def call(x, lengths):
            read(lengths)
            return (x * constant() + scale - scale)[lengths]

        return call

    constant, args = CONSTANTS[name], (torch.randn(16, 16), torch.tensor([3, 5]))
    report = compare(side(0), side(math.pi), args)
    assert report.to_dict()["detection_limit"] < 1e-11
    assert ALL_SHADOWED in str(report)


def test_tables_built_or_loaded_in_the_call_are_constants():
    torch.save(torch.rand(16), file := io.BytesIO())

    def side(scale):
        def call(x):
            window = torch.from_numpy(np.hanning(16).astype("float32"))
            return x * window * torch.load(io.BytesIO(file.getvalue())) + scale - scale

        return call

    report = compare(side(0), side(math.pi), torch.randn(16))
    assert report.to_dict()["detection_limit"] < 1e-11
    assert ALL_SHADOWED in str(report)
