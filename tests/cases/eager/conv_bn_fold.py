"""Convolution followed by frozen batch norm against one convolution with the norm folded into its
weight and bias at each call. The input is raw pixel values, so summed differences look large."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/open-mmlab/mmcv/issues/747"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        nn.init.uniform_(self.bn.weight, 0.5, 2)
        nn.init.normal_(self.bn.bias)
        nn.init.normal_(self.bn.running_mean)
        nn.init.uniform_(self.bn.running_var, 0.2, 2)
        self.fold = False

    def forward(self, x):
        conv, bn = self.conv, self.bn
        if not self.fold:
            return F.silu(bn(conv(x)))
        gain = bn.weight / (bn.running_var + bn.eps).sqrt()
        shift = (conv.bias - bn.running_mean) * gain + bn.bias
        return F.silu(F.conv2d(x, conv.weight * gain[:, None, None, None], shift, padding=1))


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(Stage(3, 16), Stage(16, 32), Stage(32, 32)).eval()
    cand = copy.deepcopy(ref)
    for stage in cand:
        stage.fold = True
    return {"reference": ref, "candidate": cand, "args": (255 * torch.rand(2, 3, 20, 20),)}
