"""Low-rank adapters in a bfloat16 stack, applied as a side branch and merged into the base weight
at each call. The merged weight is rounded once more, the side branch's sum once less."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/huggingface/peft/issues/1904"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.shrink = nn.Parameter(torch.randn(8, inputs) * inputs**-0.5)
        self.grow = nn.Parameter(torch.randn(outputs, 8) * 0.03)
        self.merged = False

    def forward(self, x):
        if self.merged:
            return F.linear(x, self.base.weight + 2 * (self.grow @ self.shrink))
        return self.base(x) + 2 * F.linear(F.linear(x, self.shrink), self.grow)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(64, 1e-6), Adapted(64, 160), Adapted(160, 64)

    def forward(self, x):
        return x + self.down(F.silu(self.up(self.norm(x))))


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(*(Block() for _ in range(6)), nn.Linear(64, 50)).bfloat16()
    cand = copy.deepcopy(ref)
    for module in cand.modules():
        if isinstance(module, Adapted):
            module.merged = True
    return {"reference": ref, "candidate": cand, "args": (torch.randn(2, 20, 64).bfloat16(),)}
