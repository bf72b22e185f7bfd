"""RMS norm by autograd against a custom function in one block of a bfloat16 model. The custom
backward leaves the gain out of its row sum; gains are near one, so the error hides in the noise."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/karpathy/llm.c/pull/763"
VERDICT = "different"
WHERE = ["ScaledRms", "blocks.2.norm"]
PHASE = "backward"


def normalise(x):
    h = x.float()
    r = (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return h * r, r


class ScaledRms(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return (normalise(x)[0] * gain).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        x, gain = ctx.saved_tensors
        unit, r = normalise(x)
        g = upstream.float()
        for_x = r * (g * gain - unit * (g * unit).mean(-1, keepdim=True))
        return for_x.to(x.dtype), (g * unit).flatten(0, -2).sum(0).to(gain.dtype)


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.05 * torch.randn(128))
        self.custom = False

    def forward(self, x):
        if self.custom:
            return ScaledRms.apply(x, self.weight)
        return (normalise(x)[0] * self.weight).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
        self.mlp = nn.Sequential(nn.Linear(128, 192), nn.SiLU(), nn.Linear(192, 128))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, x):
        return self.blocks(x)


def case():
    torch.manual_seed(0)
    ref = Net().bfloat16()
    cand = copy.deepcopy(ref)
    cand.blocks[2].norm.custom = True
    x = torch.randn(2, 16, 128).bfloat16().requires_grad_()
    return {"reference": ref, "candidate": cand, "args": (x,)}
