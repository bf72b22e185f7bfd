"""Eager against torch.compile (aot_eager) after a gradient-scaling hook is put on the same layer
of both. The compiled side has run once already and keeps its hook-free graph, so earlier layers
get unscaled gradients."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/117265"
VERDICT = "different"
WHERE = ["bridge"]
PHASE = "backward"
LIVE = True


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(8, 16)
        self.bridge = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.bridge(self.encoder(x).tanh()).tanh())


def damp(module, grad_output):
    return (0.25 * grad_output[0],)


def case():
    torch.manual_seed(0)
    ref = Net()
    inner = copy.deepcopy(ref)
    x = torch.randn(6, 8, requires_grad=True)
    torch.compiler.reset()
    cand = torch.compile(inner, backend="aot_eager")
    cand(x)
    for model in (ref, inner):
        model.bridge.register_full_backward_pre_hook(damp)
    return {"reference": ref, "candidate": cand, "args": (x,)}
