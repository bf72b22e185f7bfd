"""Eager against inductor on a model that averages instance-normalised maps, which is exactly zero,
and then scales the result to unit length. Both sides return amplified rounding noise, so they
differ by order one and neither is nearer the truth."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/181693"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Descriptor(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.norm = nn.InstanceNorm2d(16)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.head = nn.Linear(16, 8)

    def forward(self, x):
        pooled = self.pool(self.norm(self.stem(x))).flatten(1)
        return self.head(F.normalize(pooled, dim=1, eps=1e-9))


def case():
    torch.manual_seed(0)
    ref = Descriptor().eval().requires_grad_(False)
    x = torch.randn(6, 3, 14, 12)
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
