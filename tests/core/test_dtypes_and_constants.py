"""Casts, autocast, and constants that only one side has."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from closecall import compare
from tests.core.models import SEEDS, Apply, batch, mlp, named, notes, rewritten

HALVES = [torch.float16, torch.bfloat16]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_a_cast_model_is_rounding_and_hides_no_bug(dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, x = mlp(act=nn.ReLU()), batch()
        cast = copy.deepcopy(model).to(dtype)
        assert compare(model, cast, x).verdict == "rounding"
        assert compare(cast, model, x).verdict == "rounding"
    cast.norm.eps = 1e-6
    report = compare(model, cast, x)
    assert (report.verdict, report.culprit.module) == ("different", "norm")


def test_two_casts_of_one_model_are_rounding():
    model = mlp()
    half, brain = (copy.deepcopy(model).to(dtype) for dtype in HALVES)
    assert compare(half, brain, batch()).verdict == "rounding"


def test_autocast_is_declared_but_a_buried_cast_is_not():
    model, x = mlp(), batch()

    def autocast(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    assert compare(model, autocast, x).verdict == "rounding"
    port = copy.deepcopy(model)
    port.act = Apply(lambda h: F.gelu(h.bfloat16()).float())
    report = compare(model, port, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "act")
    assert 10 < report.to_dict()["bits_lost"] < 17


def test_weights_that_went_through_half_precision_are_imprecise():
    model = mlp()
    report = compare(model, copy.deepcopy(model).half().float(), batch())
    assert (report.verdict, report.culprit.phase) == ("imprecise", "state")


class Positions(nn.Module):
    def __init__(self, in_own_dtype):
        super().__init__()
        self.in_own_dtype = in_own_dtype

    def forward(self, x):
        dtype = x.dtype if self.in_own_dtype else torch.float32
        angles = torch.arange(len(x), dtype=dtype)[:, None] * (0.5 ** torch.arange(16)).to(dtype)
        return x + 0.05 * angles.sin().to(x.dtype)


def test_positions_in_bfloat16_are_imprecise():
    model, x = named(positions=Positions(False), body=mlp()), batch(rows=1024)
    cast = copy.deepcopy(model).bfloat16()
    assert compare(model, cast, x).verdict == "rounding"
    cast.positions.in_own_dtype = True
    report = compare(model, cast, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "positions")


def table(length):
    return (torch.arange(length)[:, None] * 1000 ** (-torch.arange(16) / 16)).cos()


class Stored(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.register_buffer("table", values, persistent=False)

    def forward(self, x):
        return x * self.table[: len(x)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_stored_table_matches_a_computed_one(dtype):
    model = named(rotate=Apply(lambda x: x * table(len(x)).to(x.dtype)), body=mlp(dtype))
    port, x = rewritten(model, "body.up"), batch(dtype, 512)
    port.rotate = Stored(table(2048).to(dtype))
    for sides in ((model, port), (port, model)):
        report = compare(*sides, x)
        assert report.verdict == "rounding"
        assert report.to_dict()["detection_limit"] < 1e-10
    port.body.norm.eps = 2e-5
    assert compare(model, port, x).culprit.module == "body.norm"
    port.rotate = Stored(table(2048)[1:].to(dtype))
    assert compare(model, port, x).culprit.module == "rotate"


def test_a_table_from_another_spelling_of_its_formula_is_rounding():
    rates = (-math.log(1000) * torch.arange(16) / 16).exp()
    stored = Stored((torch.arange(2048)[:, None] * rates).cos())
    assert compare(lambda x: x * table(len(x)), stored, batch(rows=2048)).verdict == "rounding"


def typed_gelu(root):
    return lambda x: 0.5 * x * (1 + (root * (x + 0.044715 * x**3)).tanh())


@pytest.mark.parametrize(
    ("root", "verdict"),
    [
        (0.7978845608, "rounding"),
        (0.79788456, "rounding"),
        (0.7978846, "rounding"),
        (0.7978, "different"),
    ],
)
def test_typed_digits(root, verdict):
    assert compare(nn.GELU("tanh"), typed_gelu(root), batch()).verdict == verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scalar_kept_as_a_tensor_costs_no_sensitivity(dtype):
    model = mlp(dtype, Apply(lambda h: h * 48**0.5))
    port = rewritten(model)
    port.act = Apply(lambda h: h * torch.tensor(48**0.5, dtype=h.dtype))
    assert compare(model, port, batch(dtype)).verdict == "rounding"
    port.norm.eps = 2e-5
    assert compare(model, port, batch(dtype)).verdict == "different"


def conv_net(dtype):
    def stage(inputs):
        norm = nn.BatchNorm2d(8)
        for tensor in (norm.weight, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 2)
        for tensor in (norm.bias, norm.running_mean):
            nn.init.normal_(tensor)
        return named(conv=nn.Conv2d(inputs, 8, 3), norm=norm, act=nn.ReLU())

    return nn.Sequential(stage(3), stage(8), stage(8)).eval().to(dtype)


def folded(model):
    port = copy.deepcopy(model)
    for stage in port:
        stage.conv, stage.norm = fuse_conv_bn_eval(stage.conv, stage.norm), nn.Identity()
    return port


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folded_weights(dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, x = conv_net(dtype), torch.randn(2, 3, 12, 12).to(dtype).requires_grad_()
        report = compare(model, folded(model), x)
        assert report.verdict == "rounding", f"seed {seed}\n{report}"
    assert "only one side has" in notes(report)
    port = folded(model)
    port[1].conv.bias.data += 0.3
    report = compare(model, port, x)
    assert (report.verdict, report.culprit.module) == ("different", "1.conv")


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_that_is_one_place_off_is_not_excused_as_a_fold(dtype):
    model = mlp(dtype)
    port = rewritten(model)
    port.down.weight.data[0, 0] *= 1 + torch.finfo(dtype).eps
    report = compare(model, port, batch(dtype))
    assert (report.verdict, report.culprit.tensor) == ("different", "down.weight")


def test_frequencies_cast_with_the_model_are_named():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 1000 ** (-torch.arange(16) / 16))

        def forward(self, x):
            return x * (torch.arange(len(x))[:, None] * self.rates.float()).cos().to(x.dtype)

    model = named(rotary=Rotary(), body=mlp())
    report = compare(model, copy.deepcopy(model).bfloat16(), batch(rows=2048))
    assert (report.verdict, report.culprit.tensor) == ("imprecise", "rotary.rates")


@pytest.mark.slow
def test_a_gap_that_folding_may_explain_is_not_blamed_on_the_first_folded_weight():
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)).eval()
    model[1].running_var.uniform_(0.5, 2)
    folded = copy.deepcopy(model)
    folded[0], folded[1] = nn.utils.fuse_linear_bn_eval(folded[0], folded[1]), nn.Identity().eval()
    x = torch.randn(64, 64)
    reports = [
        compare(model, lambda x, gain=1 + step * 5e-8: folded(x) * gain, x, backward=False)
        for step in range(1, 12)
    ]
    undecided = [report for report in reports if report.verdict == "inconclusive"]
    assert undecided
    assert not any(report.culprit and report.culprit.phase == "state" for report in undecided)


def test_among_folded_weights_the_cause_speaks_of_the_faulty_one_alone():
    layers = [
        kind(16, 16) if kind is nn.Linear else kind(16) for kind in [nn.Linear, nn.BatchNorm1d] * 3
    ]
    model = nn.Sequential(*layers).eval()
    for norm in model[1::2]:
        norm.running_var.uniform_(0.5, 2)
    folded = copy.deepcopy(model)
    folded[3].running_var *= 1.02
    for index in (0, 2, 4):
        folded[index] = nn.utils.fuse_linear_bn_eval(folded[index], folded[index + 1])
        folded[index + 1] = nn.Identity().eval()
    report = compare(model, folded, torch.randn(8, 16), backward=False)
    assert (report.verdict, report.culprit.module) == ("different", "2")
    assert "folded into it" in report.cause
