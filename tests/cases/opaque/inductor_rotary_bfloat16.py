"""Eager against inductor on bfloat16 rotary embedding with a gated feed-forward layer. The fused
kernel keeps its intermediates in float32 where eager rounds after every step."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/182225"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Rotary(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        rates = 1000.0 ** -torch.linspace(0, 1, width // 2)
        angles = torch.arange(length)[:, None] * rates
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x):
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=-1)


class Gated(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * value)


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(nn.Linear(32, 32), Rotary(20, 32), Gated(32)).bfloat16()
    x = torch.randn(4, 20, 32).bfloat16().requires_grad_()
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
