"""An inference network against a copy with batch norm folded into the convolutions. The fold does
not rescale an existing convolution bias, and only the third stage has one."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/ultralytics/yolov3/issues/807"
VERDICT = "different"
WHERE = ["stages.2"]
PHASE = "forward"


class Stage(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)
        self.bn = nn.BatchNorm2d(outputs)
        self.act = nn.LeakyReLU(0.1)
        nn.init.uniform_(self.bn.weight, 0.8, 1.2)
        nn.init.normal_(self.bn.running_mean, 0, 0.1)
        nn.init.uniform_(self.bn.running_var, 0.7, 1.3)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class FoldedStage(nn.Module):
    def __init__(self, stage):
        super().__init__()
        conv, bn = stage.conv, stage.bn
        self.folded = nn.Conv2d(conv.in_channels, conv.out_channels, 3, padding=1)
        self.act = stage.act
        with torch.no_grad():
            gain = bn.weight / (bn.running_var + bn.eps).sqrt()
            carried = 0 if conv.bias is None else conv.bias
            self.folded.weight.copy_(conv.weight * gain[:, None, None, None])
            self.folded.bias.copy_(carried + bn.bias - gain * bn.running_mean)

    def forward(self, x):
        return self.act(self.folded(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        plan = [(3, 8, False), (8, 16, False), (16, 16, True), (16, 16, False)]
        self.stages = nn.Sequential(*(Stage(*row) for row in plan))
        self.detect = nn.Conv2d(16, 6, 1)

    def forward(self, x):
        return self.detect(self.stages(x))


def case():
    torch.manual_seed(0)
    ref = Net().eval()
    cand = copy.deepcopy(ref)
    cand.stages = nn.Sequential(*map(FoldedStage, cand.stages)).eval()
    return {"reference": ref, "candidate": cand, "args": (torch.rand(2, 3, 16, 16),)}
