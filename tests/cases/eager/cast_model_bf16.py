"""A float32 network against its own copy cast to bfloat16. The code is the same; the weights and
every activation are rounded to the declared dtype, so the error is that of bfloat16."""

import copy

import torch
from torch import nn

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 32)
        self.act = nn.ReLU()

    def forward(self, x):
        return self.down(self.norm(self.act(self.up(x.to(self.up.weight.dtype)))))


def case():
    torch.manual_seed(0)
    ref = Net()
    cand = copy.deepcopy(ref).bfloat16()
    return {"reference": ref, "candidate": cand, "args": (torch.randn(24, 32),)}
