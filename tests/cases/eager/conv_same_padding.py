"""The original pads convolutions with the odd pixel at the bottom and right; the port pads evenly.
Shapes match everywhere and stride-one layers agree, but the strided one samples a shifted grid."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/taehoonlee/tensornets/issues/25"
VERDICT = "different"
WHERE = ["stages.2.conv"]
PHASE = "forward"


class TrailingPadConv(nn.Conv2d):
    def forward(self, x):
        size, stride = x.shape[-1], self.stride[0]
        missing = (-(-size // stride) - 1) * stride + self.kernel_size[0] - size
        return super().forward(F.pad(x, (missing // 2, missing - missing // 2) * 2))


class Stage(nn.Module):
    def __init__(self, inputs, outputs, stride, ported):
        super().__init__()
        if ported:
            self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        else:
            self.conv = TrailingPadConv(inputs, outputs, 3, stride)
        self.norm = nn.GroupNorm(4, outputs)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


class Net(nn.Module):
    def __init__(self, ported):
        super().__init__()
        plan = [(3, 8, 1), (8, 16, 1), (16, 24, 2), (24, 24, 1)]
        self.stages = nn.Sequential(*(Stage(*row, ported) for row in plan))
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.stages(x).mean((2, 3)))


def case():
    torch.manual_seed(0)
    ref, cand = Net(False), Net(True)
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.rand(2, 3, 24, 24),)}
