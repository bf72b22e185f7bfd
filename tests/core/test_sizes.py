"""No norm may hide a local fault, and no lucky reference may raise an alarm."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from closecall import compare
from closecall.types.bits import same_bits
from tests.core.models import DTYPES, SEEDS, Apply, batch, mlp, named, notes, rewritten


def test_single_numbers_raise_no_alarm_by_luck():
    def by_logsumexp(x, temperature):
        z = x * temperature
        return (z - z.logsumexp(-1, keepdim=True)).exp()

    for seed in range(40):
        torch.manual_seed(seed)
        args = torch.randn(8, 16), torch.tensor(1.1, requires_grad=True)
        assert compare(lambda x, t: (x * t).softmax(-1), by_logsumexp, args).passed, seed
        x = torch.randn(50)
        assert compare(lambda x: x.sum(), lambda x: x.flip(0).cumsum(0)[-1], x).passed, seed


@given(
    dtype=st.sampled_from(DTYPES),
    row=st.integers(0, 199),
    column=st.integers(0, 7),
    seed=st.integers(0, 2**20),
)
def test_one_slightly_wrong_element_is_different(dtype, row, column, seed):
    torch.manual_seed(seed)
    model = mlp(dtype)
    port, bump = rewritten(model), torch.zeros(200, 8, dtype=torch.int64)
    bump[row, column] = 1
    report = compare(model, lambda x: port(x) + bump * 1e-6, batch(dtype, 200), backward=False)
    assert report.verdict == "different"
    assert f"[{row}, {column}]" in str(report)


def test_one_imprecise_row_is_imprecise():
    def one_row_in_half(x):
        y = x.sigmoid()
        return torch.cat([y[:-1], y[-1:].half().float()])

    assert compare(torch.sigmoid, one_row_in_half, torch.randn(100_000, 16)).verdict == "imprecise"


@pytest.mark.parametrize("fill", [-1e4, -1e12, -torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("hidden", [4, 28])
def test_a_mask_hides_nothing_beside_it(fill, hidden):
    def masked(function):
        return lambda x: function(x).masked_fill(torch.arange(32) < hidden, fill)

    x, reference = torch.randn(16, 32), masked(lambda x: x / 0.7)
    assert compare(reference, masked(lambda x: x * (1 / 0.7)), x).verdict == "rounding"
    assert compare(reference, masked(lambda x: x / 0.70001), x).verdict == "different"
    assert compare(reference, masked(lambda x: x.half().float() / 0.7), x).verdict == "imprecise"


class WrittenNorm(nn.BatchNorm1d):
    leak = 0.0

    def forward(self, x):
        mean = x.mean(0)
        centred = x - mean + self.leak * (mean - mean.detach())
        return centred / (centred.square().mean(0) + self.eps).sqrt() * self.weight + self.bias


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_that_are_zero_in_theory(dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d(24, track_running_stats=False)
        model = named(up=nn.Linear(16, 24), norm=norm, act=nn.Tanh()).to(dtype)
        port, x = copy.deepcopy(model), batch(dtype, 64)
        port.norm.__class__ = WrittenNorm
        assert compare(model, port, x).verdict == "rounding", seed
    port.norm.leak = 1e-5
    report = compare(model, port, x)
    assert {t.name: t.verdict for t in report.tensors}["up.bias"] == "different"


def test_a_missing_gradient_is_different():
    report = compare(lambda x, y: x * y, lambda x, y: x * y.detach(), (batch(), batch()))
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert "missing in the candidate" in str(report)


def test_a_gradient_that_is_only_moved_is_different():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, upstream: 2 * upstream.flip(0))

    assert compare(lambda x: 2 * x, Reversed.apply, batch()).verdict == "different"


def test_overflow_in_the_candidate_is_imprecise():
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    for scale in (50, 500):
        report = compare(lambda x: x.softmax(-1), naive, scale * torch.randn(16, 32))
        assert (report.verdict, report.culprit.op) == ("imprecise", "aten.exp"), report
        assert "overflows" in report.cause


def test_overflow_in_the_reference_is_said():
    x = 50 * torch.randn(16, 32)
    report = compare(lambda x: x.exp().sum(-1).log(), lambda x: x.logsumexp(-1), x)
    assert report.verdict == "rounding"
    assert "the candidate is the more accurate" in notes(report)


def test_both_sides_far_off_is_said():
    def variance(x):
        return (x * x).mean(-1) - x.mean(-1) ** 2

    x = 3000 + torch.randn(64, 100)
    report = compare(variance, lambda x: variance(x.flip(-1)), x)
    assert report.verdict == "rounding"
    assert "both sides are far from exact" in notes(report)


def test_nan_on_one_side_is_different():
    x = torch.randn(8, 8)
    x[3] = 0
    report = compare(F.normalize, lambda x: x / x.norm(dim=1, keepdim=True), x)
    assert report.verdict == "different"
    assert "NaN" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_amplified_noise_is_rounding(dtype):
    def logistic(step):
        def run(x):
            for _ in range(18):
                x = step(x)
            return x

        return run

    reference = logistic(lambda x: 3.9 * x * (1 - x))
    for seed in SEEDS:
        torch.manual_seed(seed)
        x = (0.1 + 0.8 * torch.rand(64)).to(dtype)
        assert compare(reference, logistic(lambda x: 3.9 * (x - x * x)), x).verdict == "rounding"
    assert compare(reference, logistic(lambda x: 3.9001 * (x - x * x)), x).verdict == "different"


def test_chaos_that_swamps_float64_is_inconclusive():
    def logistic(x, step):
        for _ in range(150):
            x = step(x)
        return x

    report = compare(
        lambda x: logistic(x, lambda x: 3.9 * x * (1 - x)),
        lambda x: logistic(x, lambda x: 3.9 * (x - x * x)),
        0.1 + 0.8 * torch.rand(64),
    )
    assert report.verdict == "inconclusive"
    assert not report.passed


def test_float64_models():
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, x = mlp(torch.float64), batch(torch.float64)
        assert compare(model, rewritten(model), x).verdict == "rounding"
    port = rewritten(model)
    port.norm.eps += 1e-10
    assert compare(model, port, x).verdict == "different"
    port = rewritten(model)
    port.act = Apply(lambda h: F.gelu(h.float()).double())
    report = compare(model, port, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "act")


def test_an_unstable_formula_in_float64_is_imprecise():
    x = 1e5 + torch.randn(32, 64, dtype=torch.float64)
    report = compare(
        lambda x: x.var(-1, correction=0), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, x
    )
    assert report.verdict == "imprecise"


def test_the_bits_of_a_tensor_without_memory_can_be_compared():
    zeros = torch._efficientzerotensor((3, 4))
    assert same_bits(zeros, torch.zeros(3, 4))
    assert not same_bits(zeros[1:], torch.ones(2, 4))
