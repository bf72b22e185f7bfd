"""Races are staged with an unseeded order of summation: a real one needs two idle cores."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from closecall import Error, compare_runs
from tests.core.models import batch, mlp

LUCK = random.SystemRandom()


@torch.library.custom_op("runs_test::racing_sum", mutates_args=())
def racing_sum(x: torch.Tensor) -> torch.Tensor:
    rows = list(x.numpy())
    if not torch.are_deterministic_algorithms_enabled():
        LUCK.shuffle(rows)
    return torch.from_numpy(sum(rows))


def in_any_order(x):
    return x[LUCK.sample(range(len(x)), len(x))].unbind()


def tables(report):
    return {table["title"]: table["rows"] for table in report.to_dict()["tables"]}


def test_a_plain_model_repeats_itself():
    report = compare_runs(mlp(), batch(), runs=3)
    assert report.verdict == "identical"
    assert report.culprit is None
    assert "one thread" in str(report)


def test_seeded_dropout_and_running_statistics_are_no_fault():
    model = mlp(act=nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.5)))
    report = compare_runs(model, batch(), runs=3)
    assert report.verdict == "identical"
    assert any("random numbers" in note for note in report.notes)
    assert any("running_mean" in note for note in report.notes)
    assert model.act[0].num_batches_tracked == 0


def test_a_racing_kernel_is_rounding_and_the_switch_that_cures_it_is_tried():
    report = compare_runs(lambda x: racing_sum(x).tanh(), torch.randn(64, 32) / 8, runs=5)
    assert report.verdict == "rounding"
    assert "5 distinct results in 5 runs" in str(report)
    assert report.culprit.source.startswith(__file__)
    ((switch, result),) = tables(report)["Remedies, tried"]
    assert "use_deterministic_algorithms" in switch
    assert result.startswith("repeats")
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_switch_that_does_not_help_is_not_advised():
    report = compare_runs(lambda x: sum(in_any_order(x)), torch.randn(32, 32), runs=4)
    assert report.verdict == "rounding"
    assert tables(report)["Remedies, tried"][0][1] == "still varies"
    assert "made it repeatable" not in str(report)


@pytest.mark.parametrize("scale", [1.0, 1e-6])
@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        (lambda: torch.from_numpy(np.random.default_rng().random(16)).float(), "outside torch"),
        (LUCK.random, "Python number"),
        (
            lambda: torch.rand(16, generator=torch.Generator().manual_seed(LUCK.getrandbits(30))),
            "draws from a generator",
        ),
    ],
)
def test_an_unseeded_generator_is_different(noise, cause, scale):
    report = compare_runs(lambda x: x + scale * noise(), batch(), runs=3)
    assert report.verdict == "different"
    assert cause in report.cause
    assert report.culprit.source.startswith(__file__)
    assert "Remedies, tried" not in tables(report)


def test_a_bug_behind_a_harmless_race_is_the_one_named():
    calls = itertools.count()

    def leak(x):
        return x * (1 + 1e-3 * next(calls))

    report = compare_runs(lambda x: leak(racing_sum(x)), torch.randn(64, 32), runs=3)
    assert report.verdict == "different"
    assert report.culprit.function.endswith("leak")


def test_one_bad_run_among_good_ones_is_found():
    calls = itertools.count()
    report = compare_runs(lambda x: x * (1.01 if next(calls) == 4 else 1.0), batch())
    assert report.verdict == "different"
    assert "2 distinct results in 10 runs" in str(report)


def test_a_first_call_that_stands_alone_credits_no_switch():
    calls = itertools.count()
    report = compare_runs(lambda x: x.relu() * (2 if next(calls) else 1), batch(), runs=3)
    assert report.verdict == "different"
    assert "only the first run" in report.cause
    assert "Remedies, tried" not in tables(report)


def test_a_kernel_that_torch_knows_may_race_is_mentioned():
    report = compare_runs(lambda x: x.clone().put_(torch.tensor([0]), x[1:]), torch.randn(2))
    assert report.verdict == "identical"
    assert any("does not have a deterministic implementation" in note for note in report.notes)


def test_a_varying_backward_is_found_in_backward():
    class Noisy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * LUCK.random())

    report = compare_runs(Noisy.apply, batch(), runs=3)
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert compare_runs(Noisy.apply, batch(), runs=3, backward=False).verdict == "identical"


def test_unwritten_memory_is_different_even_where_its_bytes_repeat():
    def forgetful(x):
        out = torch.empty_like(x)
        out[:-1] = x[:-1]
        return out * 2

    def careful(x):
        out = torch.empty_like(x)
        out[:-1], out[-1] = x[:-1], x[-1]
        return out * 2

    report = compare_runs(forgetful, torch.randn(4, 16), runs=3)
    assert (report.verdict, report.culprit.op) == ("different", "aten.empty_like")
    assert compare_runs(careful, torch.randn(4, 16), runs=3).verdict == "identical"


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))
        self.calls, self.cache, self.step = 0, None, step
        self.rng = np.random.default_rng()

    def forward(self, x):
        return self.step(self, x)


def accumulate(self, x):
    self.total += x.detach().mean(0)
    return x + self.total


def count_calls(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize("step", [accumulate, count_calls, lambda self, x: x * self.rng.random()])
def test_state_that_reaches_the_next_call_is_different(step):
    model = Stateful(step)
    report = compare_runs(model, batch(), runs=2)
    assert report.verdict == "different"
    assert "next call" in report.cause
    assert model.calls == 0
    assert not model.total.any()


def test_a_module_that_overwrites_its_weight_is_different():
    model = Stateful(lambda self, x: x * self.weight.data.mul_(0.5))
    model.weight = nn.Parameter(torch.ones(16))
    report = compare_runs(model, batch(), runs=2, backward=False)
    assert (report.verdict, report.culprit.tensor) == ("different", "weight")


def test_a_cache_that_changes_nothing_is_no_fault():
    def cached(self, x):
        if self.cache is None:
            self.cache = torch.arange(16.0).sin()
        return x * self.cache

    assert compare_runs(Stateful(cached), batch(), runs=2).verdict == "identical"


def test_a_training_step_is_meant_to_move_the_weights():
    model = mlp()

    def step(x):
        loss = model(x).square().mean()
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight -= 0.1 * gradient
        return loss.detach()

    assert compare_runs(step, batch(), runs=2).verdict == "identical"


@pytest.mark.parametrize(
    "side",
    [
        lambda x, n: x[: 1 + n % 3],
        lambda x, n: [x] * (1 + n % 2),
        lambda x, n: (x, str(n)),
        lambda x, n: x.sin() if n % 2 else x.cos(),
        lambda x, n: x.roll(n, 0),
    ],
)
def test_results_that_vary_in_shape_text_path_or_order_are_different(side):
    calls = itertools.count()
    report = compare_runs(lambda x: side(x, next(calls)), torch.randn(4, 16), runs=3)
    assert report.verdict == "different"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": 1}, "from 2 up"),
        ({"runs": 2.5}, "whole number"),
        ({"backward": True}, "no result requires a gradient"),
        ({"select": 3}, "function"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Error, match=message):
        compare_runs(torch.sin, torch.randn(3), **options)
