"""Region pooling on pixel centres, against an opset 10 graph whose RoiAlign has no half-pixel
shift."""

import pathlib
import tempfile

import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

SOURCE = "https://github.com/microsoft/onnxruntime/issues/6921"
VERDICT = "different"
WHERE = ["RoiAlign", "roi_align"]
PHASE = "forward"
LIVE = True


def roi_align(features, boxes, shift=0.5):
    steps = (torch.arange(6) + 0.5) / 6
    x1, y1, x2, y2 = (boxes - shift).T[..., None]
    xs, ys = x1 + steps * (x2 - x1), y1 + steps * (y2 - y1)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), -1) / 15 * 2 - 1
    return F.avg_pool2d(
        F.grid_sample(features.expand(len(boxes), -1, -1, -1), grid, align_corners=True), 2
    )


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, image, boxes):
        return roi_align(self.conv(image).relu(), boxes)


def case():
    torch.manual_seed(0)
    ref, corner = Head().eval(), 1 + 6 * torch.rand(5, 2)
    nodes = [
        helper.make_node(
            "Conv", ["image", "conv.weight", "conv.bias"], ["c"], "conv", pads=[1] * 4
        ),
        helper.make_node("Relu", ["c"], ["r"], "relu"),
        helper.make_node(
            "RoiAlign",
            ["r", "boxes", "which"],
            ["out"],
            "pooler",
            output_height=3,
            output_width=3,
            sampling_ratio=2,
        ),
    ]
    stored = [
        numpy_helper.from_array(t.numpy(), n)
        for n, t in {**ref.state_dict(), "which": torch.zeros(5).long()}.items()
    ]
    info = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, s)
        for n, s in (("image", [1, 3, 16, 16]), ("boxes", [5, 4]), ("out", [5, 8, 3, 3]))
    ]
    graph = helper.make_graph(nodes, "head", info[:2], info[2:], stored)
    path = pathlib.Path(tempfile.mkdtemp()) / "model.onnx"
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 10)], ir_version=7), path
    )
    args = (torch.randn(1, 3, 16, 16), torch.cat([corner, corner + 3 + 4 * torch.rand(5, 2)], 1))
    return {"reference": ref, "candidate": path, "args": args}
