"""Sides on NumPy arrays."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import closecall

TARGETS = Path(__file__).with_name("array_targets.py")


def side(name, **options):
    return closecall.Process(f"{TARGETS}:{name}", options=options, arrays="numpy")


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 32) / 6)

    def forward(self, x):
        return (x @ self.weight.T).tanh() * 2


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Dense()


@pytest.fixture
def x():
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(1), requires_grad=True)


def softmax(x):
    return {"weights": x.softmax(-1), "top": x.argmax(-1)}


def test_a_right_side_is_rounding_with_loss_and_select(model, x):
    report = closecall.compare(
        model,
        side("Dense", weight=model.weight),
        x,
        select=lambda y: y[:, 2:],
        loss=lambda y: y.square().mean(),
    )
    assert report.verdict == "rounding", report
    compared = {(tensor["kind"], tensor["name"]) for tensor in report.to_dict()["tensors"]}
    assert {("gradient", "weight"), ("gradient", "args[0]"), ("output", "loss")} <= compared
    assert not report.to_dict()["notes"]


def test_other_maths_below_the_noise_is_placed_at_its_intermediate(model, x):
    report = closecall.compare(model, side("Dense", weight=model.weight, scale=2 + 1e-8), x)
    assert (report.verdict, report.culprit.module) == ("different", "scaled")


def test_a_wrong_vjp_is_placed_in_backward(model, x):
    report = closecall.compare(model, side("Dense", weight=model.weight, slope_error=1e-8), x)
    assert report.verdict == "different"
    assert (report.culprit.phase, report.culprit.function) == ("backward", "Dense.vjp")


def test_a_damaged_weight_is_named(model, x):
    report = closecall.compare(model, side("Dense", weight=model.weight.flip(0)), x)
    assert (report.verdict, report.culprit.tensor) == ("different", "weight")


def test_right_exact_values_do_not_vouch_for_wrong_real_ones(model, x):
    report = closecall.compare(model, side("WrongInFloat32", weight=model.weight), x)
    assert report.verdict == "different", report


def test_it_can_be_the_reference(model, x):
    assert closecall.compare(side("Dense", weight=model.weight), model, x).verdict == "rounding"


@pytest.mark.parametrize(
    ("options", "verdict"),
    [({}, "rounding"), ({"temperature": 1.001}, "different"), ({"through": "f2"}, "imprecise")],
)
def test_a_bare_function_is_judged_by_probes(x, options, verdict):
    report = closecall.compare(softmax, side("softmax", **options), x.detach())
    assert report.verdict == verdict, report


def test_strides_and_keywords_arrive(x):
    report = closecall.compare(
        lambda x, *, times: (x * times, torch.tensor(x.stride())),
        side("describes_its_arguments"),
        x.detach().T[::2],
        {"times": 3},
    )
    assert report.verdict == "identical", report


@pytest.mark.parametrize(
    ("name", "message"),
    [("NeverWide", "gave a float32 result"), ("BadGradient", r"shape \[32\] for argument 0")],
)
def test_a_method_that_breaks_its_contract_is_an_error(model, x, name, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.compare(model, side(name, weight=model.weight), x)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (torch.ones(3), "wrote into its argument 0"),
        (torch.ones(3, dtype=torch.bfloat16), "NumPy cannot hold a bfloat16 tensor"),
        ([torch.ones(3)], "has tensors inside"),
    ],
)
def test_what_cannot_be_compared_is_refused(argument, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.compare(side("overwrites"), torch.neg, (argument,))


def test_the_worker_never_imports_torch(tmp_path, model, x):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    worker = closecall.Process(
        f"{TARGETS}:Dense",
        options={"weight": model.weight},
        python=sys.executable,
        env={"PYTHONPATH": tmp_path},
        arrays="numpy",
    )
    assert closecall.compare(model, worker, x).passed
