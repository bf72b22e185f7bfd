"""A small model to quantise."""

from collections import OrderedDict

import torch
from torch import nn

WIDTH = 128


def network():
    layers = OrderedDict(
        norm=nn.LayerNorm(WIDTH),
        up=nn.Linear(WIDTH, 2 * WIDTH),
        act=nn.GELU(),
        middle=nn.Linear(2 * WIDTH, WIDTH),
        inner=nn.LayerNorm(WIDTH),
        down=nn.Linear(WIDTH, 64),
    )
    model = nn.Sequential(layers).eval()
    for name in LINEARS:
        nn.init.normal_(model.get_submodule(name).weight, std=0.08)
    return model


LINEARS = ("up", "middle", "down")


def tokens(dtype=torch.float32):
    return torch.randn(48, WIDTH).to(dtype)
