"""Eager against ONNX Runtime on a point-cloud model that averages 400,000 non-negative feature
rows. The runtime keeps one running float32 sum per feature where torch adds in a cascade."""

import pathlib
import tempfile
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/microsoft/onnxruntime/issues/28450"
VERDICT = "imprecise"
WHERE = ["pool", "mean", "ReduceMean"]
PHASE = "forward"
LIVE = True


class PointPool(nn.Module):
    def forward(self, x):
        return x.mean(0, keepdim=True)


def case():
    torch.manual_seed(0)
    ref = (
        nn.Sequential(
            OrderedDict(
                embed=nn.Linear(3, 8),
                act=nn.ReLU(),
                pool=PointPool(),
                head=nn.Linear(8, 16, bias=False),
            )
        )
        .eval()
        .requires_grad_(False)
    )
    x = torch.randint(4, (400_000, 3)) / 3
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    torch.onnx.export(ref, (x,), str(path), dynamo=True, verbose=False)
    return {"reference": ref, "candidate": path, "args": (x,)}
