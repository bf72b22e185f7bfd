"""Eager against ONNX Runtime on a graph network that averages incoming messages. ONNX has no mean
scatter and the exporter writes a plain one, so each node keeps a single message."""

import pathlib
import tempfile

import torch
from torch import nn

SOURCE = "https://github.com/microsoft/onnxscript/pull/582"
VERDICT = "different"
WHERE = ["aggregate", "scatter_reduce", "ScatterElements"]
PHASE = "forward"
LIVE = True


class Aggregate(nn.Module):
    def forward(self, nodes, messages, receivers):
        slots = receivers[:, None].expand_as(messages)
        empty = torch.zeros_like(nodes)
        return empty.scatter_reduce(0, slots, messages, "mean", include_self=False)


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(5, 12)
        self.message = nn.Linear(12, 12)
        self.aggregate = Aggregate()
        self.head = nn.Linear(12, 3)

    def forward(self, x, senders, receivers):
        h = self.embed(x).tanh()
        return self.head(h + self.aggregate(h, self.message(h[senders]), receivers))


def case():
    torch.manual_seed(0)
    ref = GraphNet().eval()
    args = (torch.randn(9, 5), torch.randint(9, (30,)), torch.randint(9, (30,)))
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    torch.onnx.export(ref, args, str(path), dynamo=True, verbose=False)
    return {"reference": ref, "candidate": path, "args": args}
