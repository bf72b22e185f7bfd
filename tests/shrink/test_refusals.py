"""Pairs that cannot be shrunk, and bad input."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import closecall
from closecall.shrinking.script import Script

pytestmark = pytest.mark.usefixtures("without_worker")


def test_a_pair_that_passes_is_an_error():
    with pytest.raises(closecall.Error, match=r"nothing to shrink.*identical"):
        closecall.shrink(torch.sin, torch.sin, torch.randn(3))


@pytest.mark.parametrize("budget", [-1, float("nan"), "60", None, True])
def test_a_bad_budget_is_an_error(budget):
    with pytest.raises(closecall.Error, match="budget is"):
        closecall.shrink(torch.sin, torch.cos, torch.randn(3), budget=budget)


def test_a_damaged_weight_is_named_and_nothing_is_written(tmp_path):
    model = nn.Linear(4, 4)
    port = copy.deepcopy(model)
    port.bias.data += 1
    reproducer = closecall.shrink(model, port, torch.randn(2, 4))
    assert (reproducer.verified, reproducer.script) == (False, None)
    assert "before any op runs, in bias" in str(reproducer)
    assert reproducer.report.verdict == "different"
    with pytest.raises(closecall.Error, match="no script to save"):
        reproducer.save(tmp_path / "bug.py")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="verified"):
        bool(reproducer)


def through_numpy(x):
    return torch.from_numpy(np.cos(x.numpy()))


def through_a_raw_write(x):
    out = torch.zeros_like(x)
    np.cos(x.numpy(), out=out.numpy())
    return out


@pytest.mark.parametrize("kernel", [through_numpy, through_a_raw_write])
def test_code_that_no_op_records_is_not_passed_off_as_ops(kernel):
    reproducer = closecall.shrink(torch.sin, kernel, torch.randn(40))
    assert not reproducer.verified
    assert "custom_op" in str(reproducer)


def test_results_of_another_shape_have_no_script():
    reproducer = closecall.shrink(torch.sin, lambda x: x.sin()[1:], torch.randn(4))
    assert not reproducer.verified
    assert "shape" in str(reproducer)


def test_a_script_that_does_not_reproduce_is_withheld(monkeypatch):
    monkeypatch.setattr(Script, "problem", lambda script: "its assertion held")
    reproducer = closecall.shrink(torch.sin, torch.cos, torch.randn(3))
    assert reproducer.script is None
    assert "in a fresh process its assertion held" in str(reproducer)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("pass\n", "its assertion held"),
        ("import no_such_module\n", "ModuleNotFoundError"),
        ("assert False, 'Mismatched elements'\npass\n", "AssertionError"),
        ("assert False, 'the shapes differ'\n", "the shapes differ"),
    ],
)
def test_only_a_mismatch_in_the_last_line_counts(text, problem):
    assert problem in Script(text, b"").problem()


def test_two_stored_numbers_are_no_script():
    x = torch.randn(9)
    assert not closecall.shrink(lambda x: x.sum().item(), lambda x: x.mean().item(), x).verified
