"""A small bfloat16 adapter as a side branch, and merged ahead of time without its scale of 2.
Half of the update is lost, which is about two percent of the output."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = None
VERDICT = "different"
WHERE = ["weight", "Merged"]
PHASE = "state"


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64) / 8)
        self.down = nn.Parameter(torch.randn(4, 64) / 8)
        self.up = nn.Parameter(torch.randn(64, 4) / 100)

    def forward(self, x):
        return F.linear(x, self.weight) + 2 * F.linear(F.linear(x, self.down), self.up)


class Merged(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.weight = nn.Parameter((source.weight + source.up @ source.down).detach())

    def forward(self, x):
        return F.linear(x, self.weight)


def case():
    torch.manual_seed(0)
    ref = Adapted().bfloat16()
    return {"reference": ref, "candidate": Merged(ref), "args": (torch.randn(8, 64).bfloat16(),)}
