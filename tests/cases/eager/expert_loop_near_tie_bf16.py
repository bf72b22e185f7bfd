"""Top-2 routing in bfloat16 with a loop over experts. The router adds its bias inside the product
on one side and after it on the other, and a near-tie sends a token to another expert."""

import copy

import torch
from torch import nn

SOURCE = None
VERDICT = "rounding"
WHERE = []
PHASE = None


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(32, 8)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(8))
        self.fused_bias = True

    def forward(self, x):
        scores = self.router(x) if self.fused_bias else x @ self.router.weight.T + self.router.bias
        top, chosen = scores.topk(2)
        weights, out = top.softmax(-1), torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == i)
            out = out.index_add(0, token, expert(x[token]) * weights[token, slot, None])
        return out


def case():
    torch.manual_seed(8)
    ref = Mixture().bfloat16()
    cand = copy.deepcopy(ref)
    cand.fused_bias = False
    return {"reference": ref, "candidate": cand, "args": (torch.randn(64, 32).bfloat16(),)}
