"""Odd input gets a right answer, and wrong input an error that says what to do."""

import dataclasses
import traceback

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from closecall import Error, assert_same, compare
from tests.core.models import DTYPES, batch, mlp, notes, rewritten


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"candidate": 3}, "candidate is a.* int, which cannot be called"),
        ({"reference": torch.ones(2)}, "reference is a Tensor"),
        ({"candidate": nn.ReLU}, "Pass an instance"),
        ({"candidate": nn.LazyLinear(2)}, "no values yet"),
        ({"candidate": lambda x: None}, "candidate gave nothing to compare"),
        ({"reference": lambda x: "text"}, "reference gave nothing to compare"),
        ({"args": {"x": 1}}, "kwargs="),
        ({"kwargs": [1]}, "kwargs must map"),
        ({"loss": 1}, "loss is a.* int"),
        ({"loss": lambda y: y}, "one element"),
        ({"select": lambda y: y.logits}, "select= raised"),
        ({"backward": "yes"}, "True, False or None"),
        ({"backward": True}, "no result requires a gradient"),
        ({"min_effect": -1}, "min_effect"),
        ({"seed": 0.5}, "seed"),
        ({"names": 3}, "mapping or a function"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(Error, match=message):
        compare(
            **{"reference": torch.sin, "candidate": torch.sin, "args": torch.ones(2)} | arguments
        )


def test_a_side_that_raises_keeps_its_traceback():
    def broken(x):
        raise KeyError("gone")

    with pytest.raises(Error, match=r"candidate raised: KeyError: 'gone'") as caught:
        compare(torch.sin, broken, torch.ones(2))
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"


@pytest.mark.parametrize(
    ("candidate", "told"),
    [
        (lambda x: x[:2], "shape [4, 4] in the reference and [2, 4]"),
        (lambda x: x[None], "shape [4, 4] in the reference and [1, 4, 4]"),
        (lambda x: (x, x), "the candidate returns 2 tensors"),
        (lambda x: (x, "done"), "absent in the reference"),
        (lambda x: x.to(torch.complex64) * 1j, "complex64"),
    ],
)
def test_unlike_results_are_different(candidate, told):
    report = compare(lambda x: x, candidate, torch.randn(4, 4))
    assert report.verdict == "different"
    assert told in " ".join(str(report).split())


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


def test_containers_line_up_by_name_or_else_by_position():
    def reference(x):
        return {"first": x.sin(), "second": x.cos()}

    x = batch()
    for same in (
        lambda x: {"second": x.cos(), "first": x.sin()},
        lambda x: Pair(x.sin(), x.cos()),
        lambda x: [x.sin(), x.cos()],
    ):
        assert compare(reference, same, x).verdict == "identical"
    assert compare(reference, lambda x: (x.cos(), x.sin()), x).verdict == "different"


def test_numbers_and_arrays():
    x = torch.randn(100)
    assert compare(lambda x: x.sum().item(), lambda x: x.flip(0).cumsum(0)[-1].item(), x).passed
    assert not compare(lambda x: x.sum().item(), lambda x: x[1:].sum().item(), x).passed
    assert compare(lambda x: x.exp(), lambda x: np.exp(x.numpy()), x).passed
    assert compare(lambda a: a / 3, lambda a: a * (1 / 3), x.numpy()).passed
    assert not compare(np.sin, np.tanh, x.numpy()).passed


def test_integers_are_compared_exactly():
    x = torch.tensor([2**60, 5])
    assert compare(lambda x: x * 2, lambda x: x + x, x).verdict == "identical"
    assert compare(lambda x: x * 2, lambda x: x + x + (x > 9), x).verdict == "different"


def test_nan_and_infinity_that_both_sides_have():
    x = torch.randn(64)
    x[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    report = compare(lambda x: x / 3, lambda x: x * (1 / 3), x)
    assert report.verdict == "rounding"
    assert "both sides have NaN" in notes(report)
    assert compare(lambda x: x / 3, lambda x: x / 3.0001, x).verdict == "different"
    assert compare(lambda x: x, lambda x: x.nan_to_num(), x).verdict == "different"


LAYOUTS = [
    lambda x: x,
    lambda x: x.T,
    lambda x: x[1:, ::2],
    lambda x: x[:1].expand(5, -1),
    lambda x: x[0, 0],
    lambda x: x.unfold(1, 2, 1),
]


@given(
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(LAYOUTS),
    grad=st.booleans(),
    seed=st.integers(0, 2**20),
)
def test_any_layout_is_kept_and_judged(dtype, layout, grad, seed):
    torch.manual_seed(seed)
    x = layout(torch.randn(6, 8).to(dtype)).detach().requires_grad_(grad)

    def reference(y):
        assert (y.stride(), y.storage_offset()) == (x.stride(), x.storage_offset())
        return y.sin() / 3

    assert compare(reference, lambda y: y.sin() * (1 / 3), x).passed
    assert compare(reference, lambda y: y.sin() / 3.1, x).verdict == "different"


def test_arguments_that_alias_still_do():
    def reference(a, b):
        a.add_(1)
        return b * 1

    x = torch.randn(4)
    assert compare(reference, lambda a, b: a.add_(1)[:2] * 1, (x, x[:2])).verdict == "identical"


def test_assert_same():
    model, x = mlp(), batch()
    port = rewritten(model)
    assert assert_same(model, port, x).verdict == "rounding"
    with pytest.raises(AssertionError, match="ROUNDING"):
        assert_same(model, port, x, allow="identical")
    with pytest.raises(Error, match="Choose from"):
        assert_same(model, port, x, allow="inconclusive")
    port.norm.eps = 1e-4
    with pytest.raises(AssertionError, match=r"DIFFERENT(.|\n)*norm"):
        assert_same(model, port, x, allow="imprecise")


def test_min_effect_sets_passed_only():
    model, x = mlp(torch.bfloat16), batch(torch.bfloat16)
    port = rewritten(model)
    port.norm.eps = 1e-6
    report = compare(model, port, x, min_effect=0.5)
    assert (report.verdict, report.passed) == ("different", True)
    port.norm.eps = 1e-1
    assert not compare(model, port, x, min_effect=0.5).passed


def test_a_named_tuple_is_one_argument():
    model = nn.GRU(4, 4)
    packed = nn.utils.rnn.pack_sequence([torch.randn(3, 4), torch.randn(2, 4)])
    assert compare(model, model, packed).verdict == "identical"


def test_jagged_tensors():
    model = nn.Linear(16, 8)
    x = torch.nested.nested_tensor([torch.randn(3, 16), torch.randn(5, 16)], layout=torch.jagged)
    assert compare(model, lambda x: model(x) * 3 / 3, x).passed
    assert compare(model, lambda x: model(x) * 1.001, x).verdict == "different"
