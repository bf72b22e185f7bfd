"""Schedulers, gradient accumulation, clipping and loss scalers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.amp import GradScaler
from torch.optim.lr_scheduler import LambdaLR, StepLR

from tests.training.setups import data, net, place, rewritten, train

SCALER = partial(GradScaler, "cpu")


def alone(batches=None, **options):
    model = net()
    return train(model, model, data(3) if batches is None else batches, **options)


def test_a_schedule_is_followed_and_not_advanced_by_the_judging():
    halving = partial(StepLR, step_size=2, gamma=0.5)
    same = partial(LambdaLR, lr_lambda=lambda step: 0.5 ** (step // 2))
    assert alone(data(5), scheduler=(halving, same), thorough=True).passed
    report = alone(data(5), scheduler=(halving, None))
    assert place(report)[:3] == ("different", 2, "update")
    assert "lr is 0.025 in the reference and 0.05 in the candidate" in report.cause


def test_micro_batches_against_one_batch():
    report = alone(data(9), accumulate=(1, 4))
    assert report.verdict == "rounding"
    assert "2 steps" in str(report)
    assert "last 1 of the batches" in report.to_dict()["skipped"][0]


def test_a_mean_of_means_is_not_the_mean():
    batches = data(2) + data(1, rows=3) + data(1)
    assert place(alone(batches, accumulate=(1, 2)))[:3] == ("different", 1, "forward")


def test_a_wrong_gradient_in_an_early_micro_batch():
    model = net()
    candidate = rewritten(model)

    def halve_if_odd(_, __, out):
        return (out + out.detach()) / 2 if len(out) % 2 else out

    candidate.act.register_forward_hook(halve_if_odd)
    report = train(model, candidate, data(2) + data(1, rows=5) + data(1), accumulate=2)
    assert place(report)[:3] == ("different", 1, "backward")


def test_clipping():
    def by_hand(parameters):
        norm = sum(p.grad.square().sum() for p in parameters).sqrt()
        for p in parameters:
            p.grad *= (0.1 / (norm + 1e-6)).clamp(max=1)

    assert alone(clip=(0.1, by_hand)).passed
    assert place(alone(clip=(0.1, None)))[:3] == ("different", 0, "update")


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("kind", [optim.Adam, optim.SGD])
def test_a_fused_optimizer_under_a_scaler_keeps_its_shadow(kind, clip):
    def compared(lr):
        optimizers = partial(kind, lr=1e-3), partial(kind, lr=lr, fused=True)
        return alone(data(2), optimizer=optimizers, scaler=(None, SCALER), clip=clip)

    assert compared(1e-3).passed
    assert place(compared(1.000001e-3))[:3] == ("different", 0, "update")


class HalfPrecision(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return super().forward(x)


def in_float16(model):
    candidate = copy.deepcopy(model)
    candidate.__class__ = HalfPrecision
    return candidate


@pytest.mark.slow
def test_an_overflow_lowers_the_scale_and_is_no_fault():
    model = net()
    scaler = None, partial(SCALER, init_scale=2.0**22)
    report = train(
        model, in_float16(model), data(2), scaler=scaler, scheduler=partial(StepLR, step_size=1)
    )
    assert report.verdict == "rounding"
    assert any("candidate's scaled gradients overflowed" in note for note in report.notes)


def test_a_scaler_hides_neither_a_nan_nor_the_place_of_a_fault():
    class Tanh(nn.Module):
        def forward(self, x):
            x = x * 1
            x.register_hook(lambda gradient: gradient * factor)
            return x.tanh()

    model = net()
    for factor in (torch.nan, 1.01):  # noqa: B007
        candidate = copy.deepcopy(model)
        candidate.act = Tanh()
        report = train(model, candidate, data(1), scaler=(None, partial(SCALER, init_scale=4.0)))
        assert place(report) == ("different", 0, "backward", "act")
