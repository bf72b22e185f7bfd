"""What an optimizer keeps between steps: its state, its settings and the gradients."""

import pytest
import torch
from torch import nn
from torch.optim import ASGD, SGD, AdamW

from closecall import compare_training


def trained(*optimizers):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    batches = list(torch.randn(4, 8, 8))
    return compare_training(
        model, model, batches, loss=lambda m, x: m(x).square().mean(), optimizer=optimizers
    )


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, first=torch.clone, stored=torch.float32):
        super().__init__(parameters, {})
        self.first, self.stored = first, stored

    def zero_grad(self):
        super().zero_grad(set_to_none=False)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if state := self.state[weight]:
                state["velocity"].mul_(0.9).add_(weight.grad)
            else:
                state["velocity"] = self.first(weight.grad)
            weight.sub_(0.1 * state["velocity"])
            state["velocity"].copy_(state["velocity"].to(self.stored))


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({}, "rounding"),
        ({"first": lambda gradient: gradient}, "different"),
        ({"stored": torch.bfloat16}, "imprecise"),
    ],
)
def test_state_that_is_the_gradient_itself_or_has_lost_digits(options, verdict):
    report = trained(lambda p: SGD(p, 0.1, momentum=0.9), lambda p: Momentum(p, **options))
    assert report.verdict == verdict, report


def test_an_average_that_no_update_reads():
    report = trained(lambda p: ASGD(p, t0=0), lambda p: ASGD(p, t0=1e6))
    assert report.verdict == "inconclusive"
    assert ".ax" in str(report)


@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "rounding"), (1.001e-3, "different")])
def test_a_learning_rate_in_a_tensor(rate, verdict):
    sides = lambda p: AdamW(p, 1e-3), lambda p: AdamW(p, torch.tensor(rate))
    assert trained(*sides).verdict == trained(*sides[::-1]).verdict == verdict


class WithCopies(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.copies = [weight.detach().clone().requires_grad_() for weight in parameters]
        for copy in self.copies:
            copy.grad = torch.zeros_like(copy)

    @torch.no_grad()
    def step(self):
        for weight, copy in zip(self.param_groups[0]["params"], self.copies, strict=True):
            copy.grad.copy_(weight.grad)
            weight.copy_(copy.sub_(0.01 * copy.grad))


def test_master_weights_keep_their_gradient_buffers():
    assert (report := trained(WithCopies, lambda p: SGD(p, 0.01))).passed, report
