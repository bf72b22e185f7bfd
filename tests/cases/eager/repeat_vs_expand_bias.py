"""Per-group biases spread over their tokens by expand, and by repeat_interleave. The outputs are
bit for bit equal; the two backward passes add up the bias gradient in another order."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/laekov/fastmoe/pull/7"
VERDICT = "rounding"
WHERE = []
PHASE = None


class GroupBias(nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.counts, self.interleave = counts, False
        self.bias = nn.Parameter(torch.randn(len(counts), 40))

    def forward(self, x):
        if self.interleave:
            return x + self.bias.repeat_interleave(torch.tensor(self.counts), 0)
        return x + torch.cat(
            [row.expand(n, -1) for row, n in zip(self.bias, self.counts, strict=False)]
        )


def case():
    torch.manual_seed(0)
    counts = [70, 45, 90, 51]
    ref = nn.Sequential(
        nn.Linear(24, 40, bias=False),
        GroupBias(counts),
        nn.GELU(),
        nn.Linear(40, 40, bias=False),
        GroupBias(counts),
    )
    cand = copy.deepcopy(ref)
    cand[1].interleave = cand[4].interleave = True
    return {"reference": ref, "candidate": cand, "args": (torch.randn(256, 24),)}
