"""Eager against ONNX Runtime on a log-power front end fed one very quiet clip. The export
optimiser takes the added 1e-8 for zero and deletes the addition, so the floor under the logarithm
is gone."""

import pathlib
import tempfile
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/ROCm/AMDMIGraphX/issues/2659"
VERDICT = "different"
WHERE = ["compress", "log", "Log"]
PHASE = "forward"
LIVE = True


class LogPower(nn.Module):
    def forward(self, x):
        real, imag = x.chunk(2, dim=1)
        return torch.log(real * real + imag * imag + 1e-8)


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            filters=nn.Conv1d(1, 16, 32, stride=16, bias=False),
            compress=LogPower(),
            mix=nn.Conv1d(8, 8, 3),
            act=nn.ReLU(),
            head=nn.Conv1d(8, 4, 1),
        )
    ).eval()
    x = torch.randn(3, 1, 400) * torch.tensor([1.0, 0.3, 1e-4])[:, None, None]
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    torch.onnx.export(ref, (x,), str(path), dynamo=True, verbose=False)
    return {"reference": ref, "candidate": path, "args": (x,)}
