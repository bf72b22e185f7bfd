"""Values that differ for no harm, or that were never meant to be equal, are not the fault."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import closecall
from closecall.shrinking import trials
from closecall.shrinking.guesses import is_at
from closecall.types.graph import Place
from tests.cases.eager import kv_cache_token_counter
from tests.core.test_side_effects import Cached

pytestmark = pytest.mark.usefixtures("in_this_process")


@torch.library.custom_op("shrink_tests::tanh_in_float32", mutates_args=())
def tanh_in_float32(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.tanh(x.numpy().astype(np.float32))).to(x.dtype)


def assert_fixed_by(execute, reproducer, *repairs):
    with pytest.raises(AssertionError, match="are not close"):
        execute(reproducer)
    execute(reproducer, *repairs)


def test_a_kernels_rounding_is_passed_over(execute):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    reproducer = closecall.shrink(
        lambda x: layers(x.tanh()).add(0.375).exp(),
        lambda x: layers(tanh_in_float32(x)).add(0.875).exp(),
        torch.randn(6, 8),
    )
    assert "tanh_in_float32" not in reproducer.script.partition("import")[2]
    assert_fixed_by(execute, reproducer, ("0.875)\n", "0.375)\n"))


def test_a_folded_weight_is_passed_over(execute):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.ELU(0.375))
    model[1].running_var.uniform_(0.5, 2)
    model.eval().requires_grad_(False)
    port = copy.deepcopy(model)
    port[0], port[1] = nn.utils.fuse_linear_bn_eval(port[0], port[1]), nn.Identity()
    port[3].alpha = 0.875
    reproducer = closecall.shrink(model, port, torch.randn(6, 8))
    assert "batch_norm" not in reproducer.script.partition("import")[2]
    assert_fixed_by(execute, reproducer, ("0.875)\n", "0.375)\n"))


class Scaled(nn.Module):
    def forward(self, x, scale):
        return torch.add(x.sin(), x.cos(), alpha=scale)


class Chunked(nn.Module):
    def __init__(self, scales):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm, self.mix, self.scales = nn.LayerNorm(6), Scaled(), scales

    def forward(self, x):
        parts = zip(x.chunk(len(self.scales), 1), self.scales, strict=True)
        done = [self.last(self.mix(self.norm(self.first(p)), s).tanh()).exp() for p, s in parts]
        return torch.cat(done, 1)


def test_a_chunk_is_held_against_its_slice_of_the_whole(execute):
    whole = Chunked([0.375])
    chunked = copy.deepcopy(whole)
    chunked.scales = [0.375, 0.875, 0.875]
    reproducer = closecall.shrink(whole, chunked, torch.randn(2, 9, 6))
    assert "addmm(" not in reproducer.script
    assert_fixed_by(execute, reproducer, ("alpha=0.875)\n", "alpha=0.375)\n"))


def test_a_number_read_into_python_keeps_its_tensor_as_it_was(execute):
    reproducer = closecall.shrink(
        lambda x: torch.add(x, x / x.std(), alpha=0.375),
        lambda x: torch.add(x, x / x.std().item(), alpha=0.875),
        torch.randn(12),
    )
    assert_fixed_by(execute, reproducer, ("alpha=0.875)\n", "alpha=0.375)\n"))


def test_a_write_to_an_input_is_shown(execute):
    reproducer = closecall.shrink(lambda x: x + 3, lambda x: x.add_(3), torch.randn(12))
    assert_fixed_by(execute, reproducer, ("(x, 3)", "(x, 0)"))


def test_a_fault_in_the_second_call_is_shown(execute):
    reproducer = closecall.shrink(Cached(True), Cached(True, restarts=True), torch.randn(4, 8))
    assert_fixed_by(execute, reproducer, ("(filled, 4)", "(filled, 0)"))


def test_a_kernel_that_trusts_its_sizes_is_given_no_others(execute):
    lstm = nn.LSTM(8, 8)
    reproducer = closecall.shrink(
        lambda x: lstm(x)[0], lambda x: lstm(x.flip(0))[0], torch.randn(4, 5, 8)
    )
    assert_fixed_by(execute, reproducer, ("aten.flip(x, [0])", "x"))


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod", "_checkpoint_wrapped_module"])
def test_a_wrapper_does_not_hide_the_culprits_steps(wrapper):
    def step(module):
        return SimpleNamespace(place=Place("forward", f"{wrapper}.{module}", None, None))

    assert is_at(step("h.3.norm"), closecall.Culprit(module="h.3"))
    assert not is_at(step("h.30"), closecall.Culprit(module="h.3"))


@pytest.mark.slow
def test_a_right_prefill_before_wrong_decoding_steps_is_cut_away(monkeypatch):
    monkeypatch.setattr(trials, "ISOLATED", True)
    reproducer = closecall.shrink(**kv_cache_token_counter.case(), budget=600)
    assert len(reproducer.script.splitlines()) < 150
