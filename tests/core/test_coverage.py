"""A pass says that everything the user expects to be compared was compared."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_linear_bn_eval

from closecall import compare
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict


def pair():
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
    return model, copy.deepcopy(model), torch.randn(8, 16)


def first_line(report):
    return str(report).splitlines()[0]


@given(st.sampled_from(Verdict), st.booleans())
def test_no_finding_passes_with_a_gap(verdict, tolerated):
    finding = Finding(verdict=verdict, summary="", tolerated=tolerated)
    covered = finding.covering(Coverage(gaps=(Gap("something", "look"),)))
    assert not covered.passed
    assert covered.verdict is (Verdict.INCONCLUSIVE if finding.passed else verdict)


@pytest.mark.parametrize(
    ("reference", "candidate", "x"),
    [
        (torch.log, lambda x: 7 * x.sqrt(), -torch.ones(8)),
        (torch.log, torch.log, -torch.ones(8)),
        (torch.exp, lambda x: x.exp() * 3 / 3, torch.full((8,), 50.0).half()),
        (lambda x: (x, x.log()), lambda x: (x, x.sqrt()), -torch.ones(8)),
        (torch.relu, torch.tanh, torch.ones(0, 4)),
        (torch.sum, lambda x: 2 * x.sum(), torch.ones(0, 4)),
        (lambda x: x[x > 9], lambda x: -x[x > 9], torch.ones(4)),
    ],
)
def test_nothing_left_to_compare(reference, candidate, x):
    report = compare(reference, candidate, x)
    assert report.verdict == "inconclusive"
    assert report.to_dict()["unchecked"]


def test_a_gradient_that_is_all_nan():
    x = torch.zeros(4, requires_grad=True)
    report = compare(lambda x: x.abs().sqrt(), lambda x: x.square().pow(0.25), x)
    assert not report.passed


def test_some_nan_and_a_lone_infinity_still_pass():
    x = torch.tensor([-1.0, 2.0, 3.0])
    assert compare(lambda x: (x.log(), math.inf), lambda x: (x.log(), math.inf), x).passed


def as_buffer(norm):
    weight = norm.weight.detach()
    del norm.weight
    norm.register_buffer("weight", weight)


def as_attribute(norm):
    weight = norm.weight.detach()
    del norm.weight
    norm.weight = weight


@pytest.mark.parametrize(
    "lose",
    [
        lambda norm: norm.weight.requires_grad_(False),
        as_buffer,
        as_attribute,
        lambda norm: setattr(norm, "weight", None),
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_weight_that_lost_its_gradient(lose, swapped):
    model, port, x = pair()
    lose(port[1])
    report = compare(*((port, model) if swapped else (model, port)), x)
    assert (report.verdict, report.culprit.tensor) == ("different", "1.weight")
    assert compare(model, port, x, backward=False).passed


def test_a_lost_weight_is_not_excused_by_a_small_constant():
    model, port, x = pair()
    port[1] = nn.LayerNorm(32, elementwise_affine=False)
    one = torch.tensor(1.0)
    assert compare(model, lambda x: port(x) * one, x).verdict == "different"


@pytest.mark.parametrize("cut", [lambda f: lambda x: f(x).detach(), torch.no_grad()])
def test_results_without_a_gradient(cut):
    model, port, x = pair()
    report = compare(model, cut(port.forward), x)
    assert (report.verdict, report.culprit.phase) == ("different", "backward")


def test_a_copy_for_inference_is_compared_forward_only():
    model, port, x = pair()
    port.requires_grad_(False)
    for report in compare(model, port, x), compare(port, model, x):
        assert report.verdict == "identical"
        assert "Forward only" in first_line(report)


def test_a_numpy_port_may_borrow_the_models_weights():
    layer = nn.Linear(16, 4, bias=False)
    report = compare(
        layer, lambda x: x.numpy() @ layer.weight.detach().numpy().T, torch.randn(8, 16)
    )
    assert report.passed
    assert "Forward only" in first_line(report)


@pytest.mark.parametrize("ask", ["loss", "backward", "input"])
def test_a_copy_for_inference_fails_if_a_gradient_was_asked_for(ask):
    model, port, x = pair()
    options = {"loss": {"loss": torch.sum}, "backward": {"backward": True}, "input": {}}[ask]
    x.requires_grad_(ask == "input")
    assert compare(model, port.requires_grad_(False), x, **options).verdict == "different"


def test_an_outer_no_grad_does_not_hide_a_gradient_that_was_asked_for():
    x = torch.randn(8, requires_grad=True)
    sides = torch.sin, lambda x: ((x + x.detach()) / 2).sin()
    with torch.no_grad():
        assert compare(*sides, x).verdict == "different"
    with torch.inference_mode():
        assert compare(*sides, x).verdict == "inconclusive"
    with torch.no_grad():
        assert "Forward only" in first_line(compare(*pair()))


def test_folded_weights_are_named_and_need_backward_false_no_more_than_that():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)).eval()
    model[1].running_var.uniform_(0.5, 2)
    folded, x = fuse_linear_bn_eval(*model), torch.randn(8, 16)
    report = compare(model, folded, x)
    assert report.passed
    assert "Skipped" in str(report).splitlines()[1]
    assert compare(model, folded, x, backward=True).verdict == "inconclusive"


@pytest.mark.parametrize("seed", range(4))
def test_an_epsilon_that_moves_no_bit(seed):
    torch.manual_seed(seed)
    norms = [nn.RMSNorm(64, eps=eps).bfloat16() for eps in (1e-5, 1e-6)]
    assert compare(*norms, torch.randn(4, 64).bfloat16()).verdict == "different"


def test_other_maths_that_rounds_away():
    x, tiny = (1 + torch.rand(8)).bfloat16(), torch.tensor(1e-4)
    for candidate in (lambda x: x + tiny, lambda x: x * 1.0001, lambda x: x + x.flip(0) * 1e-4):
        assert torch.equal(candidate(x), x)
        assert compare(torch.clone, candidate, x).verdict == "different"
    assert compare(lambda x: x + tiny, lambda x: x + 2 * tiny, x).verdict == "different"


def test_the_same_ops_wired_otherwise():
    x, y = torch.ones(8).bfloat16(), 1e-4 * torch.rand(8).bfloat16()
    report = compare(lambda x, y: x + y * y, lambda x, y: x + y * x, (x, y))
    assert report.verdict == "different"


def test_other_ops_for_the_same_maths_stay_identical():
    report = compare(lambda x: x * 2, lambda x: x + x, torch.randn(8))
    assert report.verdict == "identical"
    assert "every op has a float64 shadow" in str(report)
    assert "the same ops" in str(compare(*pair()))


class TimeEmbedding(nn.Module):
    def __init__(self, cast):
        super().__init__()
        self.cast, self.project = cast, nn.Linear(64, 64)

    def forward(self, t):
        frequencies = torch.exp(-math.log(10000) * torch.arange(32) / 32)
        angles = self.cast(t).float()[:, None] * frequencies
        waves = torch.cat([angles.sin(), angles.cos()], -1)
        return F.silu(self.project(waves.to(self.project.weight.dtype)))


def narrowed(t):
    return t.bfloat16()


@pytest.mark.parametrize("reference_dtype", [torch.bfloat16, torch.float32])
def test_a_loss_from_one_added_cast_needs_no_wide_margin(reference_dtype):
    model = TimeEmbedding(lambda t: t).bfloat16().to(reference_dtype)
    sound = copy.deepcopy(model).bfloat16()
    port = copy.deepcopy(sound)
    port.cast = narrowed
    t = 40 + 40 * torch.rand(16)
    report = compare(model, port, t)
    assert (report.verdict, report.culprit.function) == ("imprecise", "narrowed")
    assert report.to_dict()["bits_lost"] < math.log2(20)
    assert compare(model, sound, t).passed


def test_one_bfloat16_cast_in_a_float16_function():
    x = torch.randn(256).half()
    assert compare(lambda x: x * 3, lambda x: x.bfloat16().half() * 3, x).verdict == "imprecise"


def test_flips_that_change_the_size_of_a_result_are_bounded():
    def near(points, offset):
        moved = (points + offset).float()
        return points[(moved[1:] - moved[:-1] > 1).nonzero()[:, 0]]

    points = (torch.arange(64) * 1.5).half()
    report = compare(lambda x: near(x, 0), lambda x: near(x, 30000), points)
    assert report.verdict == "imprecise"


@pytest.mark.parametrize("wrong_call", [0, 2])
def test_unshadowed_code_that_is_wrong_at_one_call_only(wrong_call):
    calls = itertools.count()

    def kernel(x):
        return torch.from_numpy(np.tanh(x.numpy()) * (1.1 if next(calls) == wrong_call else 1))

    assert not compare(torch.tanh, kernel, torch.randn(64)).passed


def test_a_result_on_the_meta_device():
    report = compare(lambda x: (x, x.to("meta")), lambda x: (x, (2 * x).to("meta")), torch.ones(3))
    assert report.verdict == "inconclusive"


class _Reusing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "buffer":
            self.register_buffer("out", torch.zeros(9), persistent=False)
        elif how == "attribute":
            self.out = torch.zeros(9)

    def forward(self, x):
        if self.how == "fresh" or not hasattr(self, "out"):
            self.out = torch.empty_like(x)
        return torch.mul(x, 3, out=self.out)[:5]


@pytest.mark.parametrize("how", ["buffer", "attribute", "at first use", "closure"])
def test_a_result_that_the_next_call_overwrites(how):
    out, x = torch.zeros(9), torch.randn(9)
    reusing = (lambda x: torch.mul(x, 3, out=out)[:5]) if how == "closure" else _Reusing(how)
    report = compare(lambda x: (x * 3)[:5], reusing, x)
    assert report.verdict == "inconclusive"
    assert "returns output in a buffer that it keeps" in str(report)
    assert compare(lambda x: (x * 3)[:5], reusing, x, select=torch.clone).passed
    assert compare(reusing, lambda x: (x * 3)[:5], x).passed
    assert compare(reusing, reusing, x).passed


def test_a_result_that_is_kept_but_never_overwritten():
    table, x = torch.arange(9.0), torch.randn(9)
    assert compare(lambda x: (x * 3)[:5], _Reusing("fresh"), x).passed
    assert compare(lambda x: (x * 3, torch.arange(5.0)), lambda x: (x * 3, table[:5]), x).passed
