"""Faults and harmless differences in the update."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.training.setups import HandAdam, KahanSGD, MasterWeights, data, net, place, sgd, train

ADAM = partial(optim.Adam, lr=0.01)


def race(first, second, **options):
    model = net()
    return train(model, model, optimizer=(first, second), **options)


@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_adamw_kernels_are_safe(kernel):
    adamw = partial(optim.AdamW, lr=0.01)
    assert race(partial(adamw, foreach=False), partial(adamw, **{kernel: True})).passed


def test_adam_with_l2_is_not_adamw():
    report = race(
        partial(optim.AdamW, lr=0.01, weight_decay=0.01), partial(ADAM, weight_decay=0.01)
    )
    assert place(report) == ("different", 0, "update", "up")
    assert "AdamW" in report.cause


@pytest.mark.parametrize(
    ("setting", "step"), [({"eps": 1.01e-8}, 0), ({"betas": (0.9, 0.9991)}, 1)], ids=str
)
def test_a_slightly_other_setting_is_named(setting, step):
    report = race(ADAM, partial(ADAM, **setting))
    assert place(report)[:3] == ("different", step, "update")
    assert next(iter(setting)) in report.cause


@pytest.mark.parametrize("scaled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_state_under_other_keys_or_in_another_form(scaled):
    assert race(ADAM, partial(HandAdam, scaled=scaled), steps=8).verdict == "rounding"
    late = race(ADAM, partial(HandAdam, scaled=scaled, wrong_from=5), steps=8)
    assert place(late)[:3] == ("different", 5, "update")


def test_state_in_numpy_arrays():
    class NumpySGD(optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                speed = self.state[p].setdefault("speed", p.grad.numpy() * 0)
                speed *= 0.9
                speed += p.grad.numpy()
                p.detach().numpy()[...] -= 0.05 * speed

    assert race(sgd, NumpySGD).passed


def test_a_scheduler_in_a_hook_is_not_advanced_by_the_judging():
    def scheduled(parameters, period, **kernel):
        optimizer = optim.AdamW(parameters, lr=0.01, **kernel)
        scheduler = optim.lr_scheduler.StepLR(optimizer, period)
        optimizer.register_step_post_hook(lambda *_: scheduler.step())
        return optimizer

    every_fourth = partial(scheduled, period=4)
    assert race(every_fourth, partial(every_fourth, fused=True)).passed
    late = race(every_fourth, partial(scheduled, period=5, fused=True))
    assert place(late)[:3] == ("different", 4, "update")


def test_a_zero_gradient_is_not_a_missing_one():
    class Spare(nn.Tanh):
        touched = False

        def forward(self, x):
            return x.tanh() + 0 * self.weight if self.touched else x.tanh()

    model = net(Spare())
    model.act.weight = nn.Parameter(torch.ones(16))
    candidate = copy.deepcopy(model)
    candidate.act.touched = True
    assert train(model, candidate).passed
    assert place(train(model, candidate, optimizer=optim.AdamW)) == (
        "different",
        0,
        "update",
        "act",
    )


def test_sparse_gradients_against_dense_ones():
    model = nn.Embedding(10, 4)
    candidate = copy.deepcopy(model)
    candidate.sparse = True
    batches = [(torch.randint(10, (12,)), torch.randint(4, (12,))) for _ in range(4)]
    assert train(model, candidate, batches, optimizer=partial(optim.SGD, lr=0.1)).passed


def test_weights_rounded_by_the_optimizer_are_imprecise():
    def rounding(parameters):
        def squeeze(*_):
            for p in parameters:
                p.data.copy_(p.data.bfloat16())

        optimizer = sgd(parameters)
        optimizer.register_step_post_hook(squeeze)
        return optimizer

    assert place(race(sgd, rounding))[:3] == ("imprecise", 0, "update")


SMALL = partial(optim.SGD, lr=1e-3)
MASTERS = partial(MasterWeights, inner=SMALL)


def in_bfloat16(first, second, reference_dtype=torch.float32, steps=8):
    model = net().bfloat16()
    reference = copy.deepcopy(model).to(reference_dtype)
    return train(
        reference, model, data(2, dtype=reference_dtype), optimizer=(first, second), steps=steps
    )


@pytest.mark.parametrize(
    ("first", "dtype", "steps"),
    [(SMALL, torch.float32, 4), pytest.param(MASTERS, torch.bfloat16, 50, marks=pytest.mark.slow)],
)
def test_updates_lost_in_bfloat16(first, dtype, steps):
    report = in_bfloat16(first, SMALL, dtype, steps)
    assert (report.verdict, report.culprit.phase) == ("imprecise", "update")
    assert "lost in the bfloat16 weights" in report.cause


@pytest.mark.slow
@pytest.mark.parametrize("keeper", [MASTERS, partial(KahanSGD, lr=1e-3)], ids=["masters", "kahan"])
def test_updates_that_are_kept_for_later_are_not_lost(keeper):
    assert in_bfloat16(SMALL, keeper).verdict == "rounding"


class BitSGD(optim.SGD):
    """Cuts a float32 result down to bfloat16, after adding random bits if `dither` is set."""

    dither = 0

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            bits = (p.float() - 1e-3 * p.grad.float()).view(torch.int32)
            bits = bits + torch.randint_like(bits, self.dither + 1)
            p.copy_((bits & -(2**16)).view(torch.float32))


def test_truncation_is_a_steady_bias():
    report = in_bfloat16(SMALL, BitSGD, steps=2)
    assert (report.verdict, report.culprit.phase) == ("imprecise", "update")
    assert "towards zero" in report.cause


@pytest.mark.slow
def test_stochastic_rounding_has_no_bias(monkeypatch):
    monkeypatch.setattr(BitSGD, "dither", 2**16 - 1)
    assert in_bfloat16(SMALL, BitSGD, steps=20).verdict == "rounding"


def test_updates_that_bfloat16_can_hold():
    large = partial(optim.SGD, lr=0.3)
    assert in_bfloat16(large, large).verdict == "rounding"
