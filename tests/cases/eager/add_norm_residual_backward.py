"""Residual add followed by RMS norm, by autograd and as one custom function in the middle block.
The custom backward sends the residual stream's gradient through the norm instead of around it."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/Dao-AILab/quack/pull/53"
VERDICT = "different"
WHERE = ["AddThenNormalise", "blocks.1.add_norm"]
PHASE = "backward"


def inverse_rms(x):
    return (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class AddThenNormalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, update, stream):
        stream = stream + update
        r = inverse_rms(stream)
        unit = stream * r
        ctx.save_for_backward(unit, r)
        return unit, stream

    @staticmethod
    def backward(ctx, for_unit, for_stream):
        unit, r = ctx.saved_tensors
        g = for_unit + for_stream
        g = r * (g - unit * (g * unit).mean(-1, keepdim=True))
        return g, g


class AddNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * torch.randn(64))
        self.fused = False

    def forward(self, update, stream):
        if self.fused:
            unit, stream = AddThenNormalise.apply(update, stream)
        else:
            stream = stream + update
            unit = stream * inverse_rms(stream)
        return unit * self.weight, stream


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_norm = AddNorm()
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64))

    def forward(self, update, stream):
        h, stream = self.add_norm(update, stream)
        return self.mlp(h), stream


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, 64)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        update, stream = self.stem(x), x
        for block in self.blocks:
            update, stream = block(update, stream)
        return update + stream


def case():
    torch.manual_seed(0)
    ref = Net()
    cand = copy.deepcopy(ref)
    cand.blocks[1].add_norm.fused = True
    x = torch.randn(2, 16, 64, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
