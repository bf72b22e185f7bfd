"""Eager against inductor on a layer that saves its running total before adding to it. The compiled
graph makes the copy after the update, so the saved buffer is wrong while this call's output is
right."""

import copy
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/198131"
VERDICT = "different"
WHERE = ["tracker", "previous"]
PHASE = "state"
LIVE = True


class Tracker(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.register_buffer("total", torch.randn(rows, width))
        self.register_buffer("previous", torch.zeros(rows, width))

    def forward(self, x):
        self.previous[0:, :] = self.total[0:, :]
        self.total.add_(x)
        return x - 0.1 * self.total


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            embed=nn.Linear(6, 8),
            act=nn.Tanh(),
            tracker=Tracker(4, 8),
            head=nn.Linear(8, 3),
        )
    ).requires_grad_(False)
    x = torch.randn(4, 6)
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
