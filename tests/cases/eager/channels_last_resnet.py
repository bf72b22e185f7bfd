"""A small float32 residual network in training mode, in the default layout and in channels-last.
The layout selects other convolution and batch-norm kernels, which sum in another order."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/110387"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(24, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24)
        self.conv2, self.bn2 = nn.Conv2d(24, 24, 3, padding=1, bias=False), nn.BatchNorm2d(24)

    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 24, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Conv2d(24, 8, 1)
        self.layout = torch.contiguous_format

    def forward(self, x):
        x = self.stem(x.contiguous(memory_format=self.layout))
        return self.head(self.blocks(x))


def case():
    torch.manual_seed(0)
    ref = Net().train()
    cand = copy.deepcopy(ref).to(memory_format=torch.channels_last)
    cand.layout = torch.channels_last
    x = torch.randn(4, 3, 12, 12, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
