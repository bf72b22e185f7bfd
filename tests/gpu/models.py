"""Small models that reach the kernels which only a GPU has."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

from tests.core.models import named

GPU = "cuda"


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(GPU, dtype).requires_grad_()


def convnet():
    return named(
        stem=nn.Conv2d(16, 64, 3, padding=1),
        norm=nn.BatchNorm2d(64),
        act=nn.ReLU(),
        pool=nn.MaxPool2d(2),
        conv=nn.Conv2d(64, 64, 3, padding=1),
    )


class Block(nn.Module):
    def __init__(self, fused=False):
        super().__init__()
        self.fused = fused
        self.norm, self.qkv = nn.RMSNorm(128, eps=1e-5), nn.Linear(128, 384)
        self.after, self.up, self.down = nn.LayerNorm(128), nn.Linear(128, 256), nn.Linear(256, 128)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool, device=x.device).triu(1)
            mixed = (q @ k.mT / 8).masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(self.after(x))))


def blocks(dtype=torch.float32):
    """A model with attention written out, its copy with the fused kernel, and an input."""
    model = nn.Sequential(Block(), Block()).to(GPU, dtype)
    port = copy.deepcopy(model)
    for block in port:
        block.fused = True
    return model, port, randn(2, 40, 128, dtype=dtype)


def place(report):
    return report.verdict, report.culprit.module, report.culprit.phase
