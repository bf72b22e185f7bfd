"""A feature map of two million values scaled to unit length, by a sum of squares against
torch.linalg.vector_norm. The CPU norm kernel uses a plain running sum and drifts."""

import copy
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/68326"
VERDICT = "imprecise"
WHERE = ["rescale", "vector_norm"]
PHASE = "forward"
LIVE = True


class BySquares(nn.Module):
    def forward(self, x):
        return x / x.square().sum().sqrt()


class ByNorm(nn.Module):
    def forward(self, x):
        return x / torch.linalg.vector_norm(x)


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            embed=nn.Linear(8, 64),
            act=nn.Tanh(),
            rescale=BySquares(),
            head=nn.Linear(64, 4, bias=False),
        )
    ).requires_grad_(False)
    cand = copy.deepcopy(ref)
    cand.rescale = ByNorm()
    return {"reference": ref, "candidate": cand, "args": (torch.randn(32768, 8),)}
