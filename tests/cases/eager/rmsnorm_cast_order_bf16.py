"""RMS norm in a bfloat16 stack with a few very large channels. One side casts back before it
multiplies by the gain and the other after, which moves the big outputs by whole units."""

import torch
from torch import nn

SOURCE = "https://github.com/NVIDIA/TransformerEngine/issues/1132"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Norm(nn.Module):
    def __init__(self, early):
        super().__init__()
        self.early = early
        self.weight = nn.Parameter(1 + 0.3 * torch.randn(96))

    def forward(self, x):
        h = x.float()
        h = h * (h.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        if self.early:
            return h.to(x.dtype) * self.weight
        return (h * self.weight.float()).to(x.dtype)


class Block(nn.Module):
    def __init__(self, early):
        super().__init__()
        self.norm = Norm(early)
        self.mlp = nn.Sequential(nn.Linear(96, 192), nn.SiLU(), nn.Linear(192, 96))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def build(early):
    return nn.Sequential(*(Block(early) for _ in range(4)), Norm(early)).bfloat16()


def case():
    torch.manual_seed(0)
    ref, cand = build(True), build(False)
    with torch.no_grad():
        ref[4].weight[:12] *= 60
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(2, 24, 96)
    x[..., :12] *= 6
    return {"reference": ref, "candidate": cand, "args": (x.bfloat16().requires_grad_(),)}
