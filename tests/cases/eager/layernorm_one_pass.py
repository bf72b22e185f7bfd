"""Built-in layer norm against one that takes the mean of squares minus the squared mean. All three
norms of the candidate do so, but only the last sees rows whose mean dwarfs their spread."""

import torch
from torch import nn

SOURCE = "https://github.com/tracel-ai/burn/issues/5607"
VERDICT = "imprecise"
WHERE = ["blocks.2.norm"]
PHASE = "forward"


class MomentNorm(nn.LayerNorm):
    def forward(self, x):
        first, second = x.mean(-1, keepdim=True), (x * x).mean(-1, keepdim=True)
        return (x - first) * (second - first * first + self.eps).rsqrt() * self.weight + self.bias


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.norm = norm(64)

    def forward(self, x):
        return self.norm(x + self.mlp(x))


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(norm) for _ in range(3)))
        self.head = nn.Linear(64, 8)

    def forward(self, x):
        return self.head(self.blocks(x))


def case():
    torch.manual_seed(0)
    ref, cand = Net(nn.LayerNorm), Net(MomentNorm)
    with torch.no_grad():
        ref.blocks[2].mlp[2].bias += 300
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(48, 64, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
