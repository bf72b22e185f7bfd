"""Rotary tables computed at each call, and computed once by the same code and kept as buffers.
The outputs are bit-identical; the stored tables carry the float32 error of large angles."""

import torch
from torch import nn

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


def tables(length, width):
    angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, width, 2) / width)
    return angles.cos(), angles.sin()


def rotate(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Fresh(nn.Module):
    def forward(self, x):
        return rotate(x, *tables(*x.shape))


class Cached(nn.Module):
    def __init__(self, length, width):
        super().__init__()
        cos, sin = tables(length, width)
        self.register_buffer("cos", cos)
        self.register_buffer("sin", sin)

    def forward(self, x):
        return rotate(x, self.cos, self.sin)


def case():
    torch.manual_seed(0)
    return {"reference": Fresh(), "candidate": Cached(2048, 32), "args": (torch.randn(2048, 32),)}
