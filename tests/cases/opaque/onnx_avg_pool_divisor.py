"""Eager against ONNX Runtime on a network with a pooling layer that has its own divisor. The old
exporter refused that option; the current one drops it silently and divides by the window size."""

import pathlib
import tempfile
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/105349"
VERDICT = "different"
WHERE = ["pool", "avg_pool2d", "AveragePool"]
PHASE = "forward"
LIVE = True


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            stem=nn.Conv2d(3, 8, 3),
            act=nn.ReLU(),
            pool=nn.AvgPool2d(3, 2, divisor_override=8),
            mix=nn.Conv2d(8, 8, 3, bias=False),
            flat=nn.Flatten(),
            head=nn.Linear(128, 5, bias=False),
        )
    ).eval()
    x = torch.randn(2, 3, 15, 15)
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    torch.onnx.export(ref, (x,), str(path), dynamo=True, verbose=False)
    return {"reference": ref, "candidate": path, "args": (x,)}
