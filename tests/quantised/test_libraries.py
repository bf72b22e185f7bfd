"""Models that the real libraries have quantised, as they are and with a planted fault."""

import copy

import pytest
import torch
from torch import nn

import closecall
from benchmarks.quantised.quantisers import QUANTISERS, quantised, torchao
from closecall import compare, compare_stages
from tests.quantised.models import network, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_a_correct_model_is_rounding_and_left_as_it_was(quantiser):
    model, x = network(), tokens()
    candidate = quantised(model, x, quantiser)
    # On some processors, bitsandbytes takes another kernel where a gradient may be wanted.
    infer = torch.no_grad()(candidate)
    before = infer(x)
    report = compare(model, candidate, x)
    assert report.verdict == "rounding", report
    damage = report.to_dict()["damage"]
    assert 0.4 < damage["error"] / damage["expected_error"] < 2.5
    assert "Forward only" in str(report).splitlines()[0]
    assert "Damage" in str(report).splitlines()[1]
    assert torch.equal(infer(x).dequantize(), before.dequantize())


@pytest.mark.parametrize("quantiser", [name for name in QUANTISERS if "torch.ao" not in name])
def test_in_bfloat16(quantiser):
    model, x = network().bfloat16(), tokens(torch.bfloat16)
    report = compare(model, quantised(model, x, quantiser), x)
    assert report.verdict == "rounding", report


@pytest.mark.parametrize(
    "elements", [torch.float8_e4m3fn, "fp6_e2m3", "fp6_e3m2", torch.float4_e2m1fn_x2], ids=str
)
def test_microscaling(elements):
    model, x = network().bfloat16(), tokens(torch.bfloat16)
    quantiser = torchao("MX", activation_dtype=elements, weight_dtype=elements)
    report = compare(model, candidate := quantised(model, x, quantiser), x)
    assert report.verdict == "rounding", report
    candidate.middle.weight.scale.view(torch.uint8).view(-1)[:8] -= 1
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report


def test_float8_activations():
    """torchao's config asks for a GPU, but its tensors compute on the CPU too."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    model, x = network().bfloat16(), tokens(torch.bfloat16)
    candidate, inputs = copy.deepcopy(model), QuantizeTensorToFloat8Kwargs(granularity=PerRow())
    for layer in (candidate.up, candidate.middle, candidate.down):
        weight = Float8Tensor.from_hp(
            layer.weight, mm_config=Float8MMConfig(), act_quant_kwargs=inputs
        )
        layer.weight = nn.Parameter(weight, requires_grad=False)
    assert (report := compare(model, candidate, x)).verdict == "rounding", report
    assert "float8_e4m3fn inputs" in str(report)
    candidate.middle.weight.scale.mul_(1.05)
    assert compare(model, candidate, x).culprit.module == "middle"


@pytest.mark.parametrize("quantiser", ["torchao int4", "bitsandbytes nf4", "torch.ao dynamic"])
def test_other_code_is_placed_as_sharply_as_in_floats(quantiser):
    model, x = network(), tokens()
    candidate = quantised(model, x, quantiser)
    candidate.inner.eps = 1e-6
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "inner")
    assert "eps" in report.cause
    candidate.inner.eps, candidate.act = model.inner.eps, nn.GELU("tanh")
    assert compare(model, candidate, x).culprit.module == "act"


def swap_pairs(weight):
    weight.qdata.copy_(weight.qdata.view(-1, 2).flip(1).view_as(weight.qdata))


FAULTS = {
    "scale is wrong": lambda weight: weight.scale.mul_(1.03),
    "zero point is wrong": lambda weight: weight.zero_point.add_(1),
    "packing order": swap_pairs,
    "scale is wrong in": lambda weight: weight.scale[:, -1].copy_(weight.scale[:, -2]),
    "wraps around": lambda weight: weight.qdata.masked_fill_(weight.qdata == 7, -8),
    "wrong code": lambda weight: weight.qdata[3, 5].copy_(-4 if weight.qdata[3, 5] > 0 else 4),
    "never written": lambda weight: weight.qdata.zero_(),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_in_one_weight(cause):
    model, x = network(), tokens()
    candidate = quantised(model, x, "torchao int4")
    FAULTS[cause](candidate.middle.weight)
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report
    assert cause in report.cause


@pytest.mark.parametrize(
    ("quantiser", "scale"),
    [
        ("quanto int4", lambda layer: layer.weight._scale),
        ("quanto float8", lambda layer: layer.weight._scale),
        ("torchao float8", lambda layer: layer.weight.scale),
        ("bitsandbytes fp4", lambda layer: layer.weight.quant_state.absmax),
        ("bitsandbytes nf4", lambda layer: layer.weight.quant_state.offset),
        ("bitsandbytes int8", lambda layer: layer.weight.SCB),
    ],
)
def test_a_wrong_scale_in_each_library(quantiser, scale):
    model, x = network(), tokens()
    candidate = quantised(model, x, quantiser)
    scale(candidate.middle).data.mul_(1.1)
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report


def test_a_kernel_that_does_not_do_what_its_weight_says():
    model, x = network(), tokens()
    candidate = quantised(model, x, "bitsandbytes nf4")
    candidate.middle.register_forward_hook(lambda module, args, output: output * 1.01)
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "middle")


def test_a_dropped_bias():
    model, x = network(), tokens()
    candidate = quantised(model, x, "quanto int4")
    candidate.middle.bias = None
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("different", "middle")


def test_an_outlier_ruins_a_grid():
    model, x = network(), tokens()
    model.middle.weight.data[0, 0] = 40
    report = compare(model, quantised(model, x, "torch.ao dynamic"), x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "middle")
    assert "outlier" in report.cause


def test_a_static_range_that_saturates():
    model, x = network(), tokens()
    candidate = quantised(model, x, "quanto int8, static")
    candidate.down.input_scale /= 8
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "down"), report
    assert "clips" in report.cause


def test_two_quantised_sides():
    model, x = network(), tokens()
    eight, four = (quantised(model, x, name) for name in ("quanto int8", "torchao int4"))
    assert compare(eight, four, x).verdict == "rounding"
    assert compare(four, eight, x).verdict == "rounding"
    assert compare(four, model, x).verdict == "rounding"
    other = copy.deepcopy(four)
    assert compare(four, other, x).verdict == "identical"
    other.middle.weight.qdata[0, 0] ^= 1
    assert compare(four, other, x).culprit.module == "middle"


def test_the_layer_that_does_the_damage_is_ranked_first():
    model, x = network(), tokens()
    candidate = quantised(model, x, "torchao int8")
    candidate.middle = quantised(model, x, "torchao int4").middle
    (table,) = compare(model, lambda x: candidate(x), x).to_dict()["tables"]
    assert table["rows"][0][0] == "middle"
    assert table["rows"][0][1] > 0.9


def test_a_gradient_is_never_passed_unchecked():
    model, x = network(), tokens()
    assert not compare(model, quantised(model, x, "torchao int8"), x, loss=torch.sum).passed


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        from torch.ao import quantization

        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()
        self.head, self.skip = nn.Linear(8 * 8 * 8, 32), torch.ao.nn.quantized.FloatFunctional()
        self.norm.running_var.uniform_(0.2, 3)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = self.enter(x)
        x = self.skip.add(x, self.act(self.norm(self.conv(x))))
        return self.leave(self.head(x.flatten(1)))


def test_static_quantisation_with_a_folded_batch_norm():
    from torch.ao import quantization

    model, x = Residual().eval(), torch.randn(16, 8, 8, 8)
    candidate = quantization.fuse_modules(model, ["conv", "norm", "act"])
    candidate.qconfig = quantization.get_default_qconfig("x86")
    quantization.prepare(candidate, inplace=True)(x)
    quantization.convert(candidate, inplace=True)
    report = compare(model, candidate, x)
    assert report.verdict == "rounding", report
    candidate.conv.scale /= 10
    report = compare(model, candidate, x)
    assert (report.verdict, report.culprit.module) == ("imprecise", "conv"), report


def test_as_a_stage():
    model, x = network(), tokens()
    stages = {"quantise": lambda model: quantised(model, x, "torchao int4")}
    assert compare_stages(model, stages, x).verdict == "rounding"


def test_a_subclass_that_cannot_be_opened():
    class Packed(torch.Tensor):
        @staticmethod
        def __new__(cls, like):
            return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.detach.default:
                return Packed(args[0])
            raise NotImplementedError(func)

    model = network()
    candidate = copy.deepcopy(model)
    candidate.up.weight = nn.Parameter(Packed(model.up.weight), requires_grad=False)
    with pytest.raises(closecall.Error, match=r"up\.weight.*Packed"):
        compare(model, candidate, tokens())


def test_dynamic_float16():
    model, x = network(), tokens()
    candidate = torch.ao.quantization.quantize_dynamic(model, dtype=torch.float16)
    assert (report := compare(model, candidate, x)).verdict == "rounding", report
    model.middle.weight.data *= 1.01
    assert compare(model, candidate, x).culprit.module == "middle"


def test_one_layer_from_an_older_checkpoint_is_not_taken_for_calibrated():
    model, x = network(), tokens()
    older = copy.deepcopy(model)
    older.middle.weight.data += 2e-4 * torch.randn_like(older.middle.weight)
    report = compare(model, quantised(older, x, "torchao int8"), x)
    assert report.verdict == "inconclusive", report
    assert "the weights of middle are" in str(report)


def test_tokens_that_one_massive_activation_rounds_to_zero_are_no_wrong_scale():
    layer, x = nn.Sequential(nn.Linear(128, 128, bias=False)), tokens()
    x[0, 0] = 5000
    assert compare(layer, quantised(layer, x, "torch.ao dynamic"), x).verdict == "imprecise"
