"""The float64 rules, against the standard's own examples and against what torch exports."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall
from closecall.backends.onnx import rules
from closecall.backends.onnx.graph import read_model
from tests.onnx_side.graphs import every_op_shadowed, randn

pytestmark = pytest.mark.slow


def standard_examples(folder):
    import onnx
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        inputs, outputs = case.data_sets[0]
        arrays = all(
            isinstance(x, np.ndarray) and x.dtype.name in ("float32", "int64", "bool")
            for x in (*inputs, *outputs)
        )
        if len(case.model.graph.node) == 1 and arrays and inputs and outputs[0].dtype == np.float32:
            onnx.save_model(case.model, folder / "node.onnx")
            tensors = [[torch.from_numpy(x.copy()) for x in group] for group in (inputs, outputs)]
            yield case.name, read_model(folder / "node.onnx"), *tensors


def test_rules_follow_the_standard_and_keep_float64(tmp_path):
    wrong, narrow, seen = [], [], set()
    for name, model, inputs, outputs in standard_examples(tmp_path):
        if not model.body.steps or not model.body.steps[0].inputs[0]:
            continue
        (step,), given = model.body.steps, dict(zip(model.body.inputs, inputs, strict=True))

        def result(move, step=step, given=given):
            operands = [given.get(name) for name in step.inputs]
            operands = [
                x.double() if x is not None and x.is_floating_point() else x for x in operands
            ]
            if operands[0].is_floating_point():
                operands[0] = operands[0] * (1 + move * randn(*operands[0].shape).double())
            found = rules.evaluate(step, step.attributes, operands, torch.float32)
            return found and found[0].double()

        if (exact := result(0)) is None:
            continue
        seen.add(step.op)
        if exact.shape != outputs[0].shape or not exact.float().allclose(
            outputs[0], 1e-3, 1e-5, True
        ):
            wrong.append(name)
        elif step.op not in rules.STEPS and step.op != "Range":
            # A pass through float32 swallows a small move, or blows it up to a last place.
            small, large = (
                (result(move) - exact).nan_to_num(0, 0, 0).norm() for move in (1e-11, 1e-5)
            )
            if abs(small * 1e6 - large) > large / 10 + 1e-7 * exact.nan_to_num(0, 0, 0).norm():
                narrow.append(name)
    # That example counts what a window hangs over as padding; torch and the rule do not.
    assert wrong == ["test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"]
    assert narrow == []
    assert len(seen) > 100


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU())
        self.stem[1].running_var.uniform_(0.5, 2)
        self.branches = nn.ModuleList([
            nn.Conv2d(8, 8, 3, stride=2, dilation=2, groups=4, padding=2, padding_mode="reflect"),
            nn.ConvTranspose2d(8, 4, 3, stride=2, padding=1, output_padding=1),
            nn.MaxPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AdaptiveAvgPool2d(1),
            nn.Upsample(scale_factor=2),
            nn.Upsample(size=(17, 23), mode="bilinear"),
            nn.Upsample(scale_factor=1.5, mode="bicubic", align_corners=True),
            nn.Upsample(scale_factor=1.7, mode="bilinear"),
            nn.Upsample(scale_factor=2 / 3, mode="bicubic"),
            nn.PixelShuffle(2),
            nn.GroupNorm(2, 8),
            nn.InstanceNorm2d(8, affine=True),
            *(kind() for kind in (nn.GELU, nn.ELU, nn.SELU, nn.Mish, nn.Hardswish, nn.Hardsigmoid)),
            *(kind() for kind in (nn.LeakyReLU, nn.PReLU, nn.Softplus, nn.ReLU6, nn.LogSigmoid)),
        ])  # fmt: skip

    def forward(self, x):
        h = self.stem(x)
        sampled = F.grid_sample(h, x[:, :2].permute(0, 2, 3, 1).tanh(), align_corners=False)
        return sampled, *(branch(h) for branch in self.branches)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 24)
        self.encoder = nn.TransformerEncoderLayer(24, 2, 48, batch_first=True, activation="gelu")
        self.lstm, self.gru = nn.LSTM(24, 8, bidirectional=True), nn.GRU(24, 8)
        self.norm = nn.RMSNorm(24, eps=1e-6)

    def forward(self, tokens):
        h = self.norm(self.encoder(self.embed(tokens)))
        best = h.topk(3).indices
        marked = h.clone()
        marked[:, 1:3] = h[:, :2].cumsum(1)
        return (
            *(self.lstm(h)[0], self.gru(h)[0], marked, best, h.log_softmax(-1).gather(-1, best)),
            *(h.var(-1), h.logsumexp(1), F.normalize(h), h[tokens[:, 0] % 2, tokens[:, 1] % 5]),
            F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True),
        )


@pytest.mark.parametrize(("dynamo", "opset"), [(True, 18), (True, 23), (False, 17)])
@pytest.mark.parametrize("kind", [Vision, Sequences])
def test_exported_layers_differ_only_by_rounding(tmp_path, kind, dynamo, opset):
    torch.manual_seed(0)
    model = kind().eval()
    if kind is Sequences and not dynamo:
        # The TorchScript exporter has no RMS norm.
        model.norm = nn.LayerNorm(24)
    x = randn(2, 4, 12, 12) if kind is Vision else torch.randint(50, (2, 7))
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=dynamo, opset_version=opset, verbose=False)
    report = closecall.compare(model, path, x)
    assert report.verdict == "rounding", str(report)
    assert every_op_shadowed(report), str(report)
