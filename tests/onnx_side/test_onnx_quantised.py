"""Two quantised files: their levels, scales and zero points are state, and flips excuse little."""

import onnx
import onnxruntime
import pytest
import torch

import closecall
from tests.onnx_side.graphs import every_op_shadowed, randn, write

LAYER = """
    q{0}, s{0}, z{0} = DynamicQuantizeLinear(h{0})
    i{0} = MatMulInteger(q{0}, levels{0}, z{0}, zero{0})
    f{0} = Cast <to = 1> (i{0})
    both{0} = Mul(s{0}, scale{0})
    p{0} = Mul(f{0}, both{0})
    h{1} = {2}(p{0})
"""
LAYERS, WIDTH = 4, 64


def weights():
    found = {}
    for layer in range(LAYERS):
        found[f"levels{layer}"] = (randn(WIDTH, WIDTH, seed=layer) * 14).round().to(torch.int8)
        found[f"zero{layer}"] = torch.tensor(layer, dtype=torch.int8)
        found[f"scale{layer}"] = torch.tensor(0.0131 + layer / 7000)
    return found


def model(folder, name, first="Tanh", suffix="", **changes):
    body = "".join(LAYER.format(i, i + 1, "Tanh" if i else first) for i in range(LAYERS))
    text = f"g (float[N, {WIDTH}] h0) => (float[N, {WIDTH}] h{LAYERS}) {{ {body} }}"
    for word in ("levels", "zero", "scale"):
        text = text.replace(word, word + suffix)
    held = {k[:-1] + suffix + k[-1]: tensor for k, tensor in (weights() | changes).items()}
    return write(folder, text, name, held)


X = randn(256, WIDTH)


@pytest.mark.parametrize("name", ["zero2", "levels2", "scale2"])
def test_a_changed_grid_is_state_that_differs(tmp_path, name):
    changed = weights()[name]
    changed.view(-1)[0] += 1e-5 if changed.is_floating_point() else 1
    sides = model(tmp_path, "a.onnx"), model(tmp_path, "b.onnx", **{name: changed})
    report = closecall.compare(*sides, X)
    assert (report.verdict, report.culprit.tensor) == ("different", name)


def test_a_changed_zero_point_is_seen_under_other_names(tmp_path):
    changed = model(tmp_path, "b.onnx", suffix="_", zero2=torch.tensor(9, dtype=torch.int8))
    assert closecall.compare(model(tmp_path, "a.onnx"), changed, X).verdict == "different"


def test_levels_shifted_to_uint8_are_the_same_model(tmp_path):
    integers = {name: t for name, t in weights().items() if not t.is_floating_point()}
    shifted = {name: (tensor.int() + 128).to(torch.uint8) for name, tensor in integers.items()}
    report = closecall.compare(model(tmp_path, "a.onnx"), model(tmp_path, "b.onnx", **shifted), X)
    assert report.passed, str(report)
    assert every_op_shadowed(report)


@pytest.mark.parametrize("level", ["ORT_DISABLE_ALL", "ORT_ENABLE_EXTENDED"])
def test_a_saved_or_optimised_copy_passes(tmp_path, level):
    path, options = model(tmp_path, "a.onnx"), onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = str(tmp_path / "b.onnx")
    onnxruntime.InferenceSession(path, options)
    assert closecall.compare(path, tmp_path / "b.onnx", X).passed


@pytest.mark.slow
def test_flips_do_not_excuse_an_op_without_a_shadow(tmp_path):
    sides = [
        model(tmp_path, f"{alpha}.onnx", f"com.microsoft.QuickGelu <alpha = {alpha}>")
        for alpha in (1.702, 1.701)
    ]
    assert not closecall.compare(*sides, X).passed


@pytest.mark.slow
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_what_the_quantiser_writes_has_a_shadow(tmp_path, form):
    from onnxruntime import quantization

    text = """g (float[2, 4, 8, 8] x) => (float[2, 4, 6, 16] y) {
        c = Conv(x, filter, bias)
        y = MatMul(c, matrix)
    }"""
    held = {"filter": randn(4, 4, 3, 3), "bias": randn(4), "matrix": randn(6, 16)}
    source, x = write(tmp_path, text, weights=held), randn(2, 4, 8, 8, seed=1)
    path, unsigned = tmp_path / "int8.onnx", quantization.QuantType.QUInt8

    class Batches(list):
        def get_next(self):
            return self.pop() if self else None

    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        quantization.quantize_static(
            *(source, path, Batches([{"x": x.numpy()}]), quantization.QuantFormat[form]),
            per_channel=True,
            # Without VNNI, x86 kernels saturate on the full range.
            reduce_range=True,
            activation_type=unsigned,
            weight_type=unsigned,
        )
    report = closecall.compare(path, path, x)
    assert report.verdict == "identical"
    assert "every op has a float64 shadow" in report.to_dict()["checked"]
    proto = onnx.load_model(path)
    (point,) = (tensor for tensor in proto.graph.initializer if tensor.name == "filter_zero_point")
    point.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(point) + 1, point.name))
    onnx.save_model(proto, tmp_path / "changed.onnx")
    assert closecall.compare(path, tmp_path / "changed.onnx", x).verdict == "different"
