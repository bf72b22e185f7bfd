"""The example in which a C++ convolution drifts away from the built-in one."""

import importlib
from pathlib import Path

import pytest

from tests.training.setups import place

pytestmark = pytest.mark.slow


@pytest.fixture
def answer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("cpp_convolution_training").answer


@pytest.mark.parametrize("seed", range(3))
def test_the_correct_kernel_is_rounding(answer, seed):
    assert answer(seed=seed).verdict == "rounding"


def test_the_stale_kernel_is_right_at_its_first_call_only(answer):
    assert place(answer(stale=True)) == ("different", 1, "forward", "conv")


def test_a_bias_hides_the_stale_buffer(answer):
    assert answer(stale=True, bias=True).verdict == "rounding"
