"""No step passes unjudged unless its ops and scalars are known, and no empty run passes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from tests.training.setups import classify, data, net, place, rewritten, train


class Norm(nn.LayerNorm):
    """Changes one setting at its seventh call."""

    calls, late = 0, ("eps", 1e-5)

    def forward(self, x):
        if self.calls == 6:
            setattr(self, *self.late)
        self.calls += 1
        return super().forward(x)


@pytest.mark.parametrize(("copier", "eps"), [(copy.deepcopy, 1.00001e-5), (rewritten, 9e-6)])
def test_an_epsilon_that_changes_at_step_6(copier, eps):
    model = net(Norm(16))
    candidate = copier(model)
    candidate.act.late = "eps", eps
    assert place(train(model, candidate, data(8))) == ("different", 6, "forward", "act")


def test_an_epsilon_that_changes_no_bit():
    model = net(Norm(16)).bfloat16()
    candidate = copy.deepcopy(model)
    candidate.act.late = "eps", 1.0001e-5
    report = train(model, candidate, data(8, dtype=torch.bfloat16))
    assert place(report) == ("different", 6, "forward", "act")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "phase"),
    [
        (lambda model: setattr(model.act, "eps", 9e-6), "forward"),
        (lambda model: model.down.bias.requires_grad_(False), "backward"),
        (lambda model: model.down.bias.data.zero_(), "state"),
    ],
)
def test_a_change_that_the_source_of_batches_makes(change, phase):
    def batches(*changed):
        for step, batch in enumerate(data(5)):
            for model in changed if step == 3 else ():
                change(model)
            yield batch

    model = net(nn.LayerNorm(16))
    candidate = copy.deepcopy(model)
    assert place(train(model, candidate, batches(candidate)))[:3] == ("different", 3, phase)
    assert train(model, candidate, batches(model, candidate)).verdict == "identical"


@pytest.mark.parametrize("eps", [9e-9, pytest.param(1.001e-8, marks=pytest.mark.slow)])
def test_an_optimizers_epsilon_that_changes_at_step_6(eps):
    class Late(optim.Adam):
        steps = 0

        def step(self):
            if self.steps == 6:
                self.param_groups[0]["eps"] = eps
            self.steps += 1
            super().step()

    model = net()
    report = train(model, model, data(8), optimizer=(optim.Adam, Late))
    assert place(report)[:3] == ("different", 6, "update")
    assert str(eps) in report.cause


def test_the_same_ops_and_bits_need_the_judge_only_once():
    model = net(nn.BatchNorm1d(16))
    checked = train(model, copy.deepcopy(model), optimizer=optim.AdamW).to_dict()["checked"]
    assert checked == [
        "forward and backward: 1 judged, 5 with equal ops and bits",
        "update: 6 with equal ops and bits",
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda *given: classify(*given) * torch.nan},
        {"loss": lambda *given: classify(*given) + (torch.nan if len(given[1][0]) == 5 else 0)},
        {"loss": lambda *given: classify(*given) * 0},
        {"optimizer": partial(optim.SGD, lr=0)},
    ],
    ids=["NaN", "late NaN with finite gradients", "zero gradients", "no update"],
)
def test_a_run_that_shows_nothing_is_no_pass(options):
    model = net()
    report = train(model, copy.deepcopy(model), data(2) + data(1, rows=5), **options)
    assert report.verdict == "inconclusive"
    assert report.to_dict()["unchecked"]


@pytest.mark.slow
def test_a_compiler_that_gives_up_at_a_later_step():
    torch.compiler.reset()
    model = net()
    candidate = torch.compile(copy.deepcopy(model), backend="eager", dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        report = train(model, candidate, data(2) + data(1, rows=5))
    assert (report.verdict, report.culprit.step) == ("inconclusive", 2)


@pytest.mark.slow
def test_a_workspace_is_no_new_program_but_a_setting_in_a_tensor_is():
    class Scaled(nn.Module):
        def __init__(self, late):
            super().__init__()
            self.late, self.calls = late, 0
            self.last, self.factor = torch.zeros(12, 16), torch.tensor(0.5)

        def forward(self, x):
            self.calls += 1
            if self.calls == 7:
                self.factor = torch.tensor(self.late)
            self.last.copy_(x.detach())
            return x * self.factor

    model = net(Scaled(0.5))
    assert "not judged" in train(model, rewritten(model)).to_dict()["checked"][0]
    report = train(model, rewritten(model, act=Scaled(0.500002)), data(7))
    assert place(report)[:2] == ("different", 6)


@pytest.mark.parametrize(("rate", "decay"), [(1e-5, 0.0), (1e-3, 0.0101)])
def test_a_weight_decay_below_the_last_place_of_the_weights(rate, decay):
    optimizers = tuple(partial(optim.AdamW, lr=rate, weight_decay=own) for own in (0.01, decay))
    model = net()
    report = train(model, copy.deepcopy(model), data(2), optimizer=optimizers)
    assert place(report)[:3] == ("different", 0, "update")
