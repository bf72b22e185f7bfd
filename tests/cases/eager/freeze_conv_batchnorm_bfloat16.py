"""Eager against torch.jit.freeze on a bfloat16 convolution stack. Folding each batch norm into its
convolution rounds the weights once more and the activations once less."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/120545"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


def stage(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(stage(3, 16), stage(16, 16), stage(16, 16), nn.Conv2d(16, 4, 1))
    with torch.no_grad():
        for _ in range(30):
            ref(torch.randn(4, 3, 14, 14))
    ref.eval().bfloat16().requires_grad_(False)
    x = torch.randn(2, 3, 14, 14).bfloat16()
    cand = torch.jit.freeze(torch.jit.trace(copy.deepcopy(ref), x))
    return {"reference": ref, "candidate": cand, "args": (x,)}
