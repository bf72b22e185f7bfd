"""Eager against inductor on a forecaster that builds nanosecond stamps one second apart. The
vectorised kernel multiplies the int64 range in 32 bits, so stamps from the fourth on can wrap."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/175966"
VERDICT = "different"
WHERE = ["clock", "arange"]
PHASE = "forward"
LIVE = True


class Clock(nn.Module):
    def forward(self, start, steps):
        nanoseconds = start[:, None] + torch.arange(steps) * 1_000_000_000
        return nanoseconds / 1e9


class Forecaster(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.clock = Clock()
        self.when = nn.Linear(steps, 16)
        self.what = nn.Linear(steps, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, readings, start):
        seconds = self.clock(start, readings.shape[1]).to(readings.dtype)
        return self.head(torch.tanh(self.what(readings) + self.when(seconds / 10)))


def case():
    torch.manual_seed(0)
    ref = Forecaster(16).requires_grad_(False)
    args = (torch.randn(4, 16), torch.randint(10**9, (4,)))
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": args}
