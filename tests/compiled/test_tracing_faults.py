"""Faults that no backend has: a cached graph that is out of date, or a trace that is wrong."""

import pytest
import torch
from torch import nn

import closecall
from tests.compiled.planted import Net, twins

HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda _, args, out: out * 2),
    "backward": lambda module: module.register_full_backward_pre_hook(lambda _, g: (g[0] / 4,)),
}


@pytest.mark.parametrize("phase", HOOKS)
def test_a_hook_added_after_compiling(phase):
    model, twin, x = twins()
    compiled = torch.compile(twin, backend="eager")
    compiled(x)
    for net in (model, twin):
        net.embed.register_forward_hook(lambda *_: None)
        HOOKS[phase](net.gate)
    hooks = dict(twin.gate._forward_hooks), dict(twin.gate._backward_pre_hooks)

    report = closecall.compare(model, compiled, (x,))

    assert (report.culprit.phase, report.culprit.module) == (phase, "gate")
    assert "cached graph is stale" in report.to_dict()["cause"]
    assert (twin.gate._forward_hooks, twin.gate._backward_pre_hooks) == hooks
    assert not torch.equal(compiled(x), model(x)) or phase == "backward"


def test_a_stale_constant_is_placed_by_which_results_are_wrong():
    setting = {"scale": 1.0}

    @torch.compiler.assume_constant_result
    def scale():
        return setting["scale"]

    class Scaled(nn.Module):
        def forward(self, x):
            return x * scale()

    class Forked(Net):
        def __init__(self):
            super().__init__()
            self.scaled = Scaled()

        def forward(self, x):
            hidden = self.embed(x)
            return hidden.tanh(), self.scaled(hidden)

    model, twin, x = twins(Forked)
    compiled = torch.compile(twin, backend="eager")
    compiled(x)
    setting["scale"] = 2.0
    report = closecall.compare(model, compiled, (x,))
    assert (report.verdict, report.culprit.module) == ("different", "scaled")
    assert "stale" in report.to_dict()["cause"]


def test_code_that_takes_another_path_while_it_is_traced():
    class TwoFaced(nn.Module):
        def forward(self, x):
            return x.sigmoid() if torch.compiler.is_compiling() else x.tanh()

    model, twin, x = twins()
    for net in (model, twin):
        net.mix = TwoFaced()
    report = closecall.compare(model, torch.compile(twin, backend="aot_eager"), (x,))
    assert (report.culprit.module, report.culprit.op) == ("mix", "sigmoid")
    assert "eager backend shows it" in report.to_dict()["cause"]
