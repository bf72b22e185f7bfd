"""Small models and helpers that the core tests share."""

import copy
from collections import OrderedDict

import torch
from torch import nn

SEEDS = range(5)
DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(dtype=torch.float32, act=None, width=32):
    model = named(
        up=nn.Linear(16, width),
        norm=nn.LayerNorm(width),
        act=act or nn.GELU(),
        down=nn.Linear(width, 8),
    )
    nn.init.normal_(model.norm.weight, 1, 0.1)
    nn.init.normal_(model.norm.bias, 0, 0.1)
    return model.to(dtype)


class SplitLinear(nn.Linear):
    """The same maths, with the bias added after the product is rounded."""

    def forward(self, x):
        first, second = x.chunk(2, -1)
        left, right = self.weight.chunk(2, -1)
        return first @ left.T + self.bias + second @ right.T


def rewritten(model, layer="up"):
    other = copy.deepcopy(model)
    other.get_submodule(layer).__class__ = SplitLinear
    return other


def batch(dtype=torch.float32, rows=24):
    return torch.randn(rows, 16).to(dtype).requires_grad_()


def notes(report):
    return " | ".join(report.notes)
