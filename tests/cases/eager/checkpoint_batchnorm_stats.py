"""Two copies of a network take the same three training steps, one with its middle stage
checkpointed. Recomputation updates that stage's running statistics twice, so evaluation differs."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

SOURCE = "https://github.com/pytorch/pytorch/issues/96136"
VERDICT = "different"
WHERE = ["stages.1.bn"]
PHASE = "state"


class Stage(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x):
        return self.bn(self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([Stage(3, 8), Stage(8, 16), Stage(16, 16)])
        self.head = nn.Linear(16, 5)
        self.recompute = ()

    def forward(self, x):
        for i, stage in enumerate(self.stages):
            if self.training and i in self.recompute:
                x = checkpoint(stage, x, use_reentrant=False)
            else:
                x = stage(x)
        return self.head(x.mean((2, 3)))


def case():
    torch.manual_seed(0)
    ref = Net()
    cand = copy.deepcopy(ref)
    cand.recompute = (1,)
    batches = torch.randn(3, 4, 3, 12, 12)
    for net in (ref, cand):
        for batch in batches:
            with torch.enable_grad():
                net(batch).square().mean().backward()
            with torch.no_grad():
                for p in net.parameters():
                    p -= 0.05 * p.grad
            net.zero_grad()
        net.eval()
    return {"reference": ref, "candidate": cand, "args": (torch.randn(4, 3, 12, 12),)}
