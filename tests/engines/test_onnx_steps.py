"""ONNX Runtime beyond the float64 form: nodes without a rule, fusions, and a user's own session."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import closecall
from tests.onnx_side.graphs import randn, write

# The last two nodes add noise that is far larger than a slightly wrong epsilon.
FUSED_NORM = """g (float[16, 64] x) => (float[16, 64] y) <float big = {{1024}}> {{
    s = Sin(x)
    n = com.microsoft.SkipLayerNormalization <epsilon = {}> (x, s, gain)
    up = Add(n, big)
    y = Sub(up, big)
}}"""
# ONNX Runtime's fusion takes 1.4142 for the square root of two.
GELU = """g (float[8, 64] x) => (float[8, 64] y)
<float r = {1.4142}, float one = {1}, float h = {0.5}> {
    scaled = Div(x, r)
    e = Erf(scaled)
    gate = Add(e, one)
    twice = Mul(x, gate)
    gelu = Mul(twice, h)
    y = Neg(gelu)
}"""


def gelu(x):
    return -(x * ((x / 1.4142).erf() + 1) * 0.5)


@pytest.mark.parametrize(("epsilon", "right"), [("1e-5", True), ("1e-6", False)])
def test_a_node_without_a_rule_is_judged_on_its_own_input(tmp_path, epsilon, right):
    def reference(x):
        return F.layer_norm(x + x.sin(), (64,), eps=1e-5) + 1024 - 1024

    file = write(tmp_path, FUSED_NORM.format(epsilon), weights={"gain": torch.ones(64)})
    report = closecall.compare(reference, file, x := randn(16, 64) / 3)
    assert report.passed == right, report
    assert report.passed or "n (SkipLayerNormalization)" in report.cause
    assert closecall.compare(reference, file, x, min_effect=1).passed


@pytest.mark.parametrize("from_bytes", [False, True])
def test_a_session_is_judged_with_its_own_settings(tmp_path, from_bytes):
    file, x = write(tmp_path, GELU), randn(8, 64) / 2 - 2
    model = file.read_bytes() if from_bytes else file
    careful = onnxruntime.InferenceSession(
        model, disabled_optimizers=["GeluFusionL1", "GeluFusionL2"]
    )
    assert closecall.compare(gelu, careful, x).passed
    providers = onnxruntime.get_available_providers() if from_bytes else None
    report = closecall.compare(gelu, onnxruntime.InferenceSession(model, providers=providers), x)
    assert (report.verdict, report.culprit.function) == ("different", "node_gelu"), report
    assert "which it fuses with node_scaled, node_e" in report.cause


def test_a_session_whose_file_is_gone(tmp_path):
    session = onnxruntime.InferenceSession(file := write(tmp_path, GELU))
    file.unlink()
    with pytest.raises(closecall.Error, match="cannot be found"):
        closecall.compare(gelu, session, randn(8, 64))
