"""The other ways in which a quantised model reaches closecall."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.quantised.quantisers import quantised, rounded
from closecall import compare
from tests.quantised.models import network, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, eps=1e-3)
        self.act, self.head = nn.ReLU(), nn.Linear(8 * 8 * 8, 32)
        self.norm.running_var.uniform_(0.2, 3)
        self.norm.running_mean.normal_()

    def forward(self, x):
        return self.head((x + self.act(self.norm(self.conv(x)))).relu().flatten(1))


def test_static_quantisation_in_fx_mode():
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    model, x = Residual().eval(), torch.randn(16, 8, 8, 8)
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping(), (x,))
    prepared(x)
    candidate = quantize_fx.convert_fx(prepared)
    report = compare(model, candidate, x)
    assert report.verdict == "rounding", report
    candidate.conv.scale /= 10
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "conv"), report


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_loaded_with_a_quantization_config(tmp_path, library):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=2, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(128, (1, 24))
    model.save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    if library == "torchao":
        settings = transformers.TorchAoConfig(Int8WeightOnlyConfig())
    candidate = type(model).from_pretrained(
        tmp_path, quantization_config=settings, device_map="cpu"
    )
    report = compare(model, candidate, ids)
    assert report.verdict == "rounding", report
    candidate.model.layers[1].input_layernorm.variance_epsilon *= 2
    assert compare(model, candidate, ids).culprit.module == "model.layers.1.input_layernorm"


def test_compiled():
    model, x = network(), tokens()
    candidate = quantised(model, x, "torchao int8")
    report = compare(model, torch.compile(candidate, backend="aot_eager"), x)
    assert report.verdict == "rounding", report

    def faulty(graph, inputs):
        return lambda *args: [1.001 * output for output in graph(*args)]

    report = compare(model, torch.compile(candidate, backend=faulty), x)
    assert report.verdict == "inconclusive", report
    assert "compiling moves the output" in str(report)
    candidate.middle.weight.scale.mul_(1.03)
    report = compare(model, torch.compile(candidate, backend="aot_eager"), x)
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report
    torch.compiler.reset()


@pytest.mark.parametrize("quantiser", ["torchao int8", "quanto int4", "bitsandbytes int8"])
def test_a_float32_reference_and_a_bfloat16_candidate(quantiser):
    model, x = network(), tokens()
    candidate = quantised(copy.deepcopy(model).bfloat16(), x.bfloat16(), quantiser)
    report = compare(model, candidate, x)
    assert report.verdict == "rounding", report
    candidate.act = nn.SiLU()
    assert compare(model, candidate, x).culprit.module == "act"


def test_weights_that_a_function_rounds_as_it_goes_cannot_be_read():
    layer, x = network().up, tokens()
    report = compare(
        layer, lambda x: F.linear(x, rounded(layer.weight), layer.bias), x, precision="int4"
    )
    assert report.verdict == "inconclusive", report
