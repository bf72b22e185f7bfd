"""A call leaves the caller's world as it found it, however it ends."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from closecall import Error, compare
from tests.core.models import batch, mlp


class Unruly(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(act=nn.BatchNorm1d(32))
        self.register_buffer("seen", torch.zeros(()))
        self.history, self.calls, self.failure = [], [0], None

    def forward(self, x):
        self.seen = self.seen + 1
        self.history.append(x)
        self.extra = x
        self.body.up.weight.data.mul_(0.5)
        self.body.down.bias.requires_grad_(False)
        self.body.register_forward_hook(lambda *_: None)
        self.body.norm.eval()
        torch.backends.mkldnn.enabled = False
        noise = torch.rand(()) + random.random() + np.random.rand()
        return self.body(x) * noise


def world(model, x):
    return copy.deepcopy(
        {
            "state": {name: t.tolist() for name, t in model.state_dict().items()},
            "identity": [id(t) for t in (*model.parameters(), *model.buffers())],
            "grads": [
                None if t.grad is None else t.grad.tolist() for t in (x, *model.parameters())
            ],
            "trainable": [p.requires_grad for p in model.parameters()],
            "attributes": [sorted(vars(model)), len(model.history)],
            "hooks": len(model.body._forward_hooks),
            "modes": [module.training for module in model.modules()],
            "input": x.tolist(),
            "random": [
                torch.get_rng_state().tolist(),
                random.getstate(),
                np.random.get_state()[1].tolist(),
            ],
            "flags": [
                torch.backends.mkldnn.enabled,
                torch.get_default_dtype(),
                torch.is_grad_enabled(),
            ],
            "methods": sorted(vars(torch.Tensor)),
        }
    )


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 3])
def test_nothing_is_left_behind(failure, failing_call):
    model, x, calls = Unruly(), batch(), []
    model.body.up.weight.grad = torch.ones(32, 16)

    def candidate(x):
        calls.append(None)
        result = model(x) * 3 / 3
        if failure and len(calls) >= failing_call:
            raise failure
        return result

    before = world(model, x)
    raised = {ValueError: Error}.get(failure, failure)
    with pytest.raises(raised) if raised else contextlib.nullcontext():
        assert compare(model, candidate, x).verdict == "rounding"
    assert world(model, x) == before


def test_the_callers_graph_can_still_be_differentiated():
    model, x = mlp(act=nn.BatchNorm1d(32)), batch()
    pending, scale = model(x).sum(), x.exp()
    compare(lambda x: model(x * scale), lambda x: model(scale * x) * 3 / 3, x.sin())
    assert x.grad is None
    (pending + scale.sum()).backward()
    assert x.grad is not None


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_without_autograd(context):
    model = mlp()
    port = copy.deepcopy(model)
    port.norm.eps = 1e-6
    with context():
        assert compare(model, port, torch.randn(4, 16)).culprit.module == "norm"
    assert compare(model, context()(lambda x: port(x)), batch()).culprit.module == "norm"
