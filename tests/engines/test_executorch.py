"""An ExecuTorch program on XNNPACK."""

import pytest
import torch
from torch import nn

import closecall

pytestmark = pytest.mark.slow


def test_a_lowered_program(tmp_path):
    pytest.importorskip("executorch", reason="run: make runtimes")
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16), nn.Softmax(-1)).eval()
    x, path = torch.randn(8, 32), tmp_path / "model.pte"
    exported = torch.export.export(model, (x,))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)
    report = closecall.compare(model, path, x)
    assert report.verdict == "rounding", report
    model[0].bias.data[3] += 0.5
    assert closecall.compare(model, path, x).verdict == "different"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(closecall.Error, match="ExecuTorch cannot load"):
        closecall.compare(model, path, x)
