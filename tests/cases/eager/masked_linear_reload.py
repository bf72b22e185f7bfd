"""A network with one randomly masked layer against a fresh instance restored from its parameters
alone. The mask is a buffer, was never saved, and is drawn anew."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pyro-ppl/pyro/issues/1839"
VERDICT = "different"
WHERE = ["layers.2.mask"]
PHASE = "state"


class OrderedLinear(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        rank = torch.randperm(width)
        self.register_buffer("mask", (rank[:, None] >= rank).float())

    def forward(self, x):
        return F.linear(x, self.weight * self.mask, self.bias)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(12, 40), nn.ELU(), OrderedLinear(40), nn.ELU(), nn.Linear(40, 24)
        )

    def forward(self, x):
        shift, log_scale = self.layers(x).chunk(2, -1)
        return {"sample": x * log_scale.exp() + shift, "log_det": log_scale.sum(-1)}


def case():
    torch.manual_seed(0)
    ref, cand = Net(), Net()
    cand.load_state_dict(dict(ref.named_parameters()), strict=False)
    return {"reference": ref, "candidate": cand, "args": (torch.randn(16, 12),)}
