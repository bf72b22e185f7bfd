"""Built-in and written-out batch norm in training mode. The biases in front of it have a true
gradient of zero, so each side returns pure rounding noise there and they agree in no digit."""

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/82493"
VERDICT = "rounding"
WHERE = []
PHASE = None


class WrittenNorm(nn.BatchNorm1d):
    def forward(self, x):
        centred = x - x.mean(0)
        return centred / (centred.square().mean(0) + self.eps).sqrt() * self.weight + self.bias


def build(norm):
    return nn.Sequential(
        nn.Linear(20, 64),
        norm(64, track_running_stats=False),
        nn.Tanh(),
        nn.Linear(64, 64),
        norm(64, track_running_stats=False),
        nn.Tanh(),
        nn.Linear(64, 16),
    )


def case():
    torch.manual_seed(0)
    ref, cand = build(nn.BatchNorm1d), build(WrittenNorm)
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(96, 20, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
