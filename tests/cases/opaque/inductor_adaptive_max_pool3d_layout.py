"""Eager against inductor on a channels-last 3-D network. Outputs agree, but the compiled backward
hands strided pooling indices to a kernel that reads them as dense, so gradient lands on other
voxels."""

import copy
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/197888"
VERDICT = "different"
WHERE = ["pool", "adaptive_max_pool3d"]
PHASE = "backward"
LIVE = True


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            stem=nn.Conv3d(3, 4, 3, padding=1),
            act=nn.Tanh(),
            pool=nn.AdaptiveMaxPool3d((2, 3, 2)),
            flat=nn.Flatten(),
            head=nn.Linear(48, 5),
        )
    ).to(memory_format=torch.channels_last_3d)
    x = torch.randn(2, 3, 4, 6, 6).contiguous(memory_format=torch.channels_last_3d)
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
