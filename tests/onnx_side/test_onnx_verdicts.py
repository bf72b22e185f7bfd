"""Exact values for a graph, and whose fault a difference is."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall
from closecall.backends.trial import Trial
from tests.onnx_side.graphs import every_op_shadowed, randn, write

NORM = """g (float[16, 64] x) => (float[16, 64] y) {{
    n = LayerNormalization <epsilon = {}> (x, gain)
    y = Softmax(n)
}}"""
LOOP = """g (float[8, 8] x) => (float[8, 8] y, float[3, 8, 8] all) <int64 n = {3}, float z = {0}> {
    total = ReduceSum <keepdims = 0> (x)
    positive = Greater(total, z)
    start = If(positive) <
        then_branch = a () => (float[8, 8] s) { s = Sin(x) },
        else_branch = b () => (float[8, 8] c) { c = Cos(x) }
    >
    y, all = Loop(n, "", start) <
        body = step (int64 i, bool on, float[8, 8] h)
            => (bool more, float[8, 8] next, float[8, 8] p) {
            more = Identity(on)
            p = MatMul(h, x)
            next = local.Squash(p)
        }
    >
}
<domain: "local", opset_import: ["" : 20]>
Squash (a) => (b) { b = Tanh(a) }
"""


def norm(x):
    return F.layer_norm(x, (64,), eps=1e-5).softmax(-1)


def norm_file(folder, epsilon, name="model.onnx"):
    return write(folder, NORM.format(epsilon), name, {"gain": torch.ones(64)})


def test_a_float_attribute_stands_for_the_number_that_it_rounds(tmp_path):
    report = closecall.compare(norm, norm_file(tmp_path, "0.00001"), randn(16, 64) / 100)
    assert report.verdict == "rounding"
    assert every_op_shadowed(report)


@pytest.mark.parametrize("onnx_first", [False, True])
def test_a_fault_below_the_rounding_noise_is_seen(tmp_path, onnx_first):
    sides = norm, norm_file(tmp_path, "0.0000101")
    report = closecall.compare(*sides[:: -1 if onnx_first else 1], randn(16, 64))
    assert report.verdict == "different"
    assert "layernorm" in report.culprit.op.lower().replace("_", "")
    assert any("the exporter is" in note for note in report.to_dict()["notes"])


def test_two_files(tmp_path):
    first, x = norm_file(tmp_path, "0.00001"), randn(16, 64)
    assert closecall.compare(first, first, x).verdict == "identical"
    report = closecall.compare(first, norm_file(tmp_path, "0.000001", "other.onnx"), x)
    assert (report.verdict, report.culprit.function) == ("different", "node_n")
    assert "epsilon is 1e-05 in the reference and 1e-06" in report.to_dict()["cause"]


def test_two_files_that_sum_in_another_order(tmp_path):
    head = "g (float[4, 4096] x, float[4096, 8] w) => (float[4, 8] y)"
    turned = '{ a = Transpose(x) b = Transpose(w) y = Einsum <equation = "ji,kj->ik"> (a, b) }'
    paths = write(tmp_path, head + "{ y = MatMul(x, w) }"), write(tmp_path, head + turned, "b.onnx")
    assert closecall.compare(*paths, (randn(4, 4096), randn(4096, 8, seed=1))).passed


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_loops_and_functions_are_followed(tmp_path, sign):
    def unrolled(x, steps=3):
        h, products = x.sin() if x.sum() > 0 else x.cos(), []
        for _ in range(steps):
            products.append(h @ x)
            h = products[-1].tanh()
        return h, torch.stack(products)

    report = closecall.compare(unrolled, write(tmp_path, LOOP), sign * randn(8, 8))
    assert report.verdict == "rounding"
    assert every_op_shadowed(report)


def test_half_precision_is_held_to_its_own_rounding(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
    text = """g (float16[N, 64] x) => (float16[N, 64] y) {
        h = Gemm <transB = 1> (x, w, b)
        y = Tanh(h)
    }"""
    path = write(tmp_path, text, weights={"w": model[0].weight.half(), "b": model[0].bias.half()})
    assert closecall.compare(model, path, randn(32, 64)).verdict == "rounding"


def test_a_hidden_downcast_is_imprecise(tmp_path):
    text = """g (float[64, 64] x) => (float[64, 64] y) {
        e = Exp(x)
        h = Cast <to = 10> (e)
        f = Cast <to = 1> (h)
        y = Sqrt(f)
    }"""
    report = closecall.compare(lambda x: x.exp().sqrt(), write(tmp_path, text), randn(64, 64))
    assert (report.verdict, report.culprit.function) == ("imprecise", "node_h")


def test_quantising_costs_what_its_grid_should(tmp_path):
    text = """g (float[64] x) => (float[64] y) {
        levels, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(levels, scale, zero)
    }"""
    report = closecall.compare(torch.clone, write(tmp_path, text), randn(64))
    assert report.verdict == "rounding"
    assert "int8" in report.to_dict()["summary"]


@pytest.mark.parametrize(("alpha", "verdict"), [("1.702", "rounding"), ("1.7", "different")])
def test_a_node_without_a_rule_is_judged_by_its_real_values(tmp_path, alpha, verdict):
    text = f"""g (float[64, 64] x) => (float[64, 64] y) {{
        p = Sin(x)
        q = com.microsoft.QuickGelu <alpha = {alpha}> (p)
        y = MatMul(q, x)
    }}"""

    def reference(x):
        return (x.sin() * (1.702 * x.sin()).sigmoid()) @ x

    report = closecall.compare(reference, write(tmp_path, text), randn(64, 64) / 3)
    assert report.verdict == verdict
    assert "no float64 shadow for com.microsoft.QuickGelu" in str(report.to_dict()["checked"])
    assert report.passed or report.culprit.op == "com.microsoft.QuickGelu"


def test_a_wrong_rule_raises_no_alarm(tmp_path, monkeypatch):
    path = write(tmp_path, "g (float[999] x) => (float[999] y) { y = Erf(x) }")
    closecall.compare(path, path, randn(999))
    monkeypatch.setattr(torch.Tensor, "erf", lambda x: torch.erf(x) * 1.001)
    report = closecall.compare(torch.erf, path, randn(999))
    assert report.verdict == "rounding"
    assert not every_op_shadowed(report)


def test_a_wrong_kernel_is_named(tmp_path, monkeypatch):
    path = write(tmp_path, "g (float[999] x) => (float[999] y) { t = Tanh(x) y = Exp(t) }")
    closecall.compare(path, path, randn(999))
    from closecall.backends.onnx import sessions

    opened = sessions.open_session

    def with_a_wrong_tanh(model, *args, **kwargs):
        model = (
            onnx.load_model(model)
            if model == path
            else type(model).FromString(model.SerializeToString())
        )
        for node in model.graph.node:
            node.op_type = node.op_type.replace("Tanh", "Atan")
        return opened(model, *args, **kwargs)

    monkeypatch.setattr(sessions, "open_session", with_a_wrong_tanh)
    report = closecall.compare(lambda x: x.tanh().exp(), path, randn(999))
    assert (report.verdict, report.culprit.op) == ("different", "onnx.Tanh")
    assert "Tanh kernel (node node_t) is wrong" in report.to_dict()["cause"]


def test_a_lossy_kernel_is_imprecise_only_in_the_candidate(tmp_path):
    text = """g (float[N, 8] x) => (float[1, 8] y) <int64[1] axes = {0}> {
        m = ReduceMean(x, axes)
        y = Sqrt(m)
    }"""
    sides = (lambda x: x.mean(0, keepdim=True).sqrt()), write(tmp_path, text)
    x = torch.full((30_000, 8), 0.1) + torch.arange(8) / 7
    report = closecall.compare(*sides, x)
    assert (report.verdict, report.culprit.op) == ("imprecise", "onnx.ReduceMean")
    assert "kernel (node node_m)" in report.to_dict()["cause"]
    assert closecall.compare(*sides[::-1], x).verdict in ("rounding", "inconclusive")


def test_the_judge_tells_a_steadily_lossy_kernel_from_a_bug(tmp_path, monkeypatch):
    """The running sum absorbs its small terms on any nearby inputs, so only the audit can tell."""
    text = """g (float[N, 8] x) => (float[1, 8] y) <int64[1] axes = {0}> {
        e = Exp(x)
        y = ReduceMean(e, axes)
    }"""
    sides = (lambda x: x.exp().mean(0, keepdim=True)), write(tmp_path, text)
    x = randn(30_000, 8) / 10 - 9.2
    x[0] *= -1
    monkeypatch.setattr(Trial, "diagnosed", lambda trial, finding: finding)
    assert closecall.compare(*sides, x).verdict == "imprecise"
    assert closecall.compare(*sides[::-1], x).verdict in ("rounding", "inconclusive")


def test_the_optimisers_pass_is_named(tmp_path):
    """The fusion takes 1.4142 for the square root of two."""
    text = """g (float[8, 64] x) => (float[8, 64] y)
    <float r = {1.4142}, float one = {1}, float h = {0.5}> {
        scaled = Div(x, r)
        e = Erf(scaled)
        gate = Add(e, one)
        twice = Mul(x, gate)
        gelu = Mul(twice, h)
        y = Neg(gelu)
    }"""

    def reference(x):
        return -(x * ((x / 1.4142).erf() + 1) * 0.5)

    report = closecall.compare(reference, write(tmp_path, text), randn(8, 64) / 2 - 2)
    assert (report.verdict, report.culprit.function) == ("different", "node_gelu")
    assert "pass GeluFusionL1 changes the result of node node_gelu" in report.to_dict()["cause"]


def test_another_epsilon_is_no_rounding_of_a_constant_however_late_it_shows(tmp_path):
    graph = """g (float[16, 64] x) => (float[16, 64] y) {
        n = LayerNormalization <epsilon = 0.000001> (x, gain)
        close = Mul(x, unit)
        gap = Sub(n, close)
        y = Tanh(gap)
    }"""
    x = F.layer_norm(randn(16, 64), (64,), eps=0) * 8
    file = write(
        tmp_path, graph, "model.onnx", {"gain": torch.ones(64), "unit": torch.tensor(0.125)}
    )
    report = closecall.compare(lambda x: (F.layer_norm(x, (64,)) - x * 0.125).tanh(), file, x)
    assert (report.verdict, report.culprit.op) == ("different", "onnx.LayerNormalization")
