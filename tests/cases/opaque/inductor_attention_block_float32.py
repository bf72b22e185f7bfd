"""Eager against inductor on two float32 attention blocks, forward and backward. Fused kernels add
in another order and nothing else changes."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/179578"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = parts.permute(2, 0, 3, 1, 4).unbind(0)
        scores = torch.matmul(q, k.transpose(-2, -1)) / q.shape[-1] ** 0.5
        mixed = torch.matmul(scores.softmax(dim=-1), v).transpose(1, 2).flatten(2)
        return x + F.gelu(self.out(mixed))


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(Block(32, 2), Block(32, 2), nn.Linear(32, 16))
    x = torch.randn(3, 24, 32, requires_grad=True)
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
