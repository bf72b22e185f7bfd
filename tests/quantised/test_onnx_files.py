"""Files that ONNX Runtime's own quantisers have written, against float files and torch models."""

import copy

import onnx
import pytest
import torch
from torch import nn

from benchmarks.quantised.quantisers import quantised_file
from closecall import compare
from tests.quantised.models import network, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def exported(model, x, folder):
    path = folder / "float.onnx"
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=20)
    return path


def quantise(source, x, form):
    return quantised_file(source, {"x": x}, form)


def changed(path, wanted, change):
    """A copy, with the last stored tensor whose name is `wanted` changed."""
    proto = onnx.load_model(path)
    *_, tensor = (tensor for tensor in proto.graph.initializer if wanted(tensor))
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(values).astype(values.dtype), tensor.name))
    onnx.save_model(proto, path.with_stem("changed"))
    return path.with_stem("changed")


def is_weight_scale(tensor):
    return tensor.name.startswith("onnx::MatMul") and "scale" in tensor.name


FORMS = [
    *("dynamic", "dynamic, per channel", "QDQ", "QDQ, per channel", "MatMulNBits"),
    *("MatMulNBits, symmetric", "MatMulNBits, int8 inputs", "MatMulNBits, QDQ"),
]


@pytest.mark.parametrize("form", FORMS)
def test_each_form(tmp_path, form):
    model, x = network(), tokens()[None]
    source = exported(model, x, tmp_path)
    path = quantise(source, x, form)
    faulty = changed(path, is_weight_scale, lambda scale: 1.05 * scale)
    for reference in (source, model):
        report = compare(reference, path, x)
        assert report.verdict == "rounding", report
        damage = report.to_dict()["damage"]
        assert 0.4 < damage["error"] / damage["expected_error"] < 3
        report = compare(reference, faulty, x)
        assert (report.verdict, report.culprit.module) == ("different", "down"), report
        assert "scale is wrong" in report.cause
    model.inner.eps = 1e-6
    report = compare(model, path, x)
    assert (report.verdict, report.culprit.module) == ("different", "inner"), report


def convolutions():
    layers = [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16, eps=1e-3), nn.ReLU(), nn.Conv2d(16, 16, 3)]
    model = nn.Sequential(*layers, nn.ReLU6(), nn.Flatten(), nn.Linear(16 * 6 * 6, 32)).eval()
    model[1].running_var.uniform_(0.2, 3)
    model[1].running_mean.normal_()
    model[3].weight.data *= 12
    return model, torch.randn(8, 8, 10, 10)


def test_a_folded_batch_norm_and_activations_that_went_into_a_range(tmp_path):
    model, x = convolutions()
    path = quantise(exported(model, x, tmp_path), x, "QDQ, per channel")
    assert not {"Relu", "Clip"} & operators(path)
    report = compare(model, path, x)
    assert report.verdict == "rounding", report
    narrow = changed(path, lambda tensor: tensor.name == "x_scale", lambda scale: scale / 10)
    assert compare(model, narrow, x).verdict == "imprecise"
    model[2] = nn.LeakyReLU()
    assert compare(model, path, x).verdict == "different"


def operators(path):
    return {node.op_type for node in onnx.load_model(path).graph.node}


class Shared(nn.Module):
    """Two layers read one input, so its quantiser cannot be fused into either."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(128, 64), nn.Linear(128, 64), nn.Linear(64, 32)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


def test_dynamic_ops_that_the_runtime_has_fused(tmp_path):
    import onnxruntime

    model, x = Shared().eval(), tokens()[None]
    unfused, options = (
        quantise(exported(model, x, tmp_path), x, "dynamic"),
        onnxruntime.SessionOptions(),
    )
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(unfused, options)
    assert operators(path) >= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    assert (report := compare(model, path, x)).verdict == "rounding", report
    for name in ("up", "down"):
        weight = model.get_submodule(name).weight
        weight.data *= 1.05
        report = compare(model, path, x)
        assert (report.verdict, report.culprit.module) == ("different", name), report
        assert "scale is wrong" in report.cause
        weight.data /= 1.05
    model.down.bias.data += 1e-3
    assert compare(model, path, x).verdict == "different"


def test_dynamic_convolutions(tmp_path):
    model, x = convolutions()
    path = quantise(source := exported(model, x, tmp_path), x, "dynamic")
    assert "ConvInteger" in operators(path)
    for reference in (source, model):
        assert (report := compare(reference, path, x)).verdict == "rounding", report
    faulty = changed(path, lambda tensor: tensor.name == "3.weight_scale", lambda s: 1.05 * s)
    report = compare(model, faulty, x)
    assert (report.verdict, report.culprit.module) == ("different", "3"), report


def test_a_form_that_cannot_be_taken_apart(tmp_path):
    model, x = convolutions()
    report = compare(model, quantise(exported(model, x, tmp_path), x, "QOperator"), x)
    assert report.verdict == "inconclusive"
    assert "QLinearConv" in str(report)


def test_two_formats(tmp_path):
    model, x = network(), tokens()[None]
    source = exported(model, x, tmp_path)
    eight = quantise(source, x, "dynamic").rename(tmp_path / "eight.onnx")
    report = compare(eight, quantise(source, x, "MatMulNBits"), x)
    assert report.verdict == "rounding", report


def test_a_model_that_was_trained_with_the_same_rounding(tmp_path):
    class Rounds(nn.Linear):
        def forward(self, x):
            return super().forward(torch.fake_quantize_per_tensor_affine(x, 2**-5, 0, -128, 127))

    model, x = Rounds(128, 32).eval(), tokens()
    assert compare(model, exported(model, x, tmp_path), x).verdict != "different"


def test_published_minilm_has_one_scale_for_activations_with_outliers():
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    text = "The committee met on Tuesday, and after a long debate it agreed to fund the library."
    given = dict(AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    model = AutoModel.from_pretrained(name, add_pooling_layer=False, attn_implementation="eager")
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    report = compare(model, path, (), given)
    assert report.verdict == "imprecise", report
    assert "outlier" in report.cause
    assert "the rest of the code with the original weights: rounding" in report.to_dict()["checked"]
    assert {t["verdict"] for t in report.to_dict()["tensors"] if t["kind"] == "state"} <= {
        "rounding",
        "imprecise",
    }


def test_an_activation_that_is_read_back_with_another_scale(tmp_path):
    model, x = network(), tokens()[None]
    proto = onnx.load_model(path := quantise(exported(model, x, tmp_path), x, "QDQ"))
    stored = {tensor.name: tensor for tensor in proto.graph.initializer}
    readers = [n for n in proto.graph.node if n.op_type == "DequantizeLinear"]
    node = [n for n in readers if n.input[0] not in stored][2]
    scale = onnx.numpy_helper.to_array(stored[node.input[1]])
    proto.graph.initializer.append(onnx.numpy_helper.from_array(scale * 1.01, "larger"))
    node.input[1] = "larger"
    onnx.save_model(proto, path)
    report = compare(model, path, x)
    assert report.verdict == "different", report
    assert "1.01 times" in report.cause


def test_a_batch_norm_that_has_seen_no_data(tmp_path):
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3)
    model, x = nn.Sequential(*layers).eval(), torch.randn(4, 8, 12, 12)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (x,))
    observed(x)
    path = quantise(exported(model, x, tmp_path), x, "QDQ, per channel")
    for candidate in (quantize_fx.convert_fx(observed), path):
        assert (report := compare(model, candidate, x)).verdict == "rounding", report
