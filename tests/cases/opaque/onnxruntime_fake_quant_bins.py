"""Eager against ONNX Runtime on a network that rounds its activations to a fixed grid. These are
tie flips: a few values fall within rounding of a bin edge, and each side puts some in another bin
than float64 does."""

import pathlib
import tempfile

import torch
from torch import nn

SOURCE = "https://github.com/NVIDIA/TensorRT/issues/2354"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Grid(nn.Module):
    def forward(self, x):
        return torch.round(x * 256) / 256


def case():
    torch.manual_seed(0)
    ref = (
        nn.Sequential(
            nn.Linear(48, 128),
            nn.LayerNorm(128),
            nn.GELU(),
            nn.Linear(128, 128),
            nn.LayerNorm(128),
            Grid(),
            nn.Linear(128, 10),
        )
        .eval()
        .requires_grad_(False)
    )
    x = torch.randn(2048, 48)
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    torch.onnx.export(ref, (x,), str(path), dynamo=True, verbose=False)
    return {"reference": ref, "candidate": path, "args": (x,)}
