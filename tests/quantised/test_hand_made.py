"""Quantisation by hand, which `precision=` declares, and calibrated methods."""

import copy
import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from benchmarks.quantised.quantisers import gptq, rounded
from closecall import Error, compare
from closecall.quantisation.codes import NAMED
from closecall.quantisation.grid import Grid, Quantised
from closecall.quantisation.soundness import check_weight
from tests.quantised.models import LINEARS, WIDTH, network, tokens


def with_weights(model, change):
    candidate = copy.deepcopy(model)
    for name in LINEARS:
        layer = candidate.get_submodule(name)
        layer.weight.data = change(name, layer.weight.data)
    return candidate


@given(
    st.sampled_from(sorted(NAMED)),
    st.sampled_from([(0, 0), (1, 0), (0, 1), (1, 32), (16, 48)]),
    st.booleans(),
    st.integers(0, 2**16),
)
def test_the_nearest_values_are_sound_and_scaled_ones_are_not(codes, block, known, seed):
    weight = torch.randn(40, 100, generator=torch.Generator().manual_seed(seed))
    grid = Grid(NAMED[codes], block, symmetric=not codes.startswith("int"))
    fitted = grid.fitted(weight)
    values = fitted.nearest(weight)
    assert check_weight(weight, Quantised(values, fitted if known else grid)).verdict == "rounding"
    assert check_weight(weight, Quantised(1.5 * values, grid)).verdict == "different"


def test_rows_of_zeros_do_not_lie_on_a_grid_of_their_own():
    weight, grid = torch.randn(128, 64), Grid(NAMED["int4"], (1, 0), symmetric=False)
    values = grid.nearest(weight)
    values[-2:] = 0
    assert "2 rows" in check_weight(weight, Quantised(values, grid)).cause


@pytest.mark.parametrize("to_exponent", [torch.floor, torch.ceil])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float6_e2m3", "float4_e2m1"])
def test_blocks_whose_scales_are_powers_of_two(name, to_exponent):
    """The MX standard rounds the exponent down, and clips. Others round it up."""
    codes, model, x = NAMED[name], network().bfloat16(), tokens(torch.bfloat16)
    top = 2 ** int(math.log2(codes.high)) if to_exponent is torch.floor else codes.high

    def microscaled(_, weight):
        blocks = weight.view(-1, 32).float()
        scale = to_exponent((blocks.abs().amax(1, keepdim=True) / top).log2()).exp2()
        values = codes.nearest((blocks / scale).clamp(codes.low, codes.high)) * scale
        return values.view_as(weight).to(weight)

    candidate = with_weights(model, microscaled)
    assert (report := compare(model, candidate, x, precision=name)).verdict == "rounding", report
    candidate.middle.weight.data[:2] *= 2
    assert compare(model, candidate, x, precision=name).culprit.module == "middle"


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_in_float_codes_a_scale_is_told_from_a_rounding_mode(name):
    weight = torch.randn(64, 256)
    grid = Grid(NAMED[name], (1, 0)).fitted(weight)
    for factor in (0.8, 0.97, 1.1):
        scaled = dataclasses.replace(grid, scale=factor * grid.scale)
        sound = check_weight(weight, Quantised(factor * grid.nearest(weight), scaled))
        assert "scale is wrong" in sound.cause
    codes = (weight / grid.scale).to(getattr(torch, name))
    too_large = codes.float().abs() > (weight / grid.scale).abs()
    truncated = (codes.view(torch.uint8) - too_large.byte()).view(codes.dtype).float() * grid.scale
    assert "towards zero" in check_weight(weight, Quantised(truncated, grid)).cause


def test_a_tie_may_go_either_way():
    """Half-precision originals have many. They must not look like a direction of rounding."""
    weight = torch.randn(64, 256).bfloat16()
    grid = Grid(NAMED["float6_e2m3"], (1, 32), power_of_two=True).fitted(weight.float())
    values = -grid.nearest(-weight.float())
    values[0, 0] = grid.nearest(values + 1.2 * grid.step(values))[0, 0]
    assert check_weight(weight, Quantised(values, grid)).verdict == "rounding"


def test_quantisation_that_nothing_declares_declares_nothing():
    model, x = network(), tokens()
    candidate = with_weights(model, lambda name, weight: rounded(weight))
    assert compare(model, candidate, x).verdict == "different"
    report = compare(model, candidate, x, precision="int4")
    assert report.verdict == "rounding"
    assert "int4 in groups of 32" in str(report)
    assert not compare(model, candidate, x, precision=torch.int8).passed


@pytest.mark.parametrize(
    ("cause", "to_code"),
    [("rounds down", torch.floor), ("zero point", lambda codes: codes.round() + 1)],
)
def test_a_mistake_in_one_layer(cause, to_code):
    model = network()
    candidate = with_weights(
        model, lambda name, w: rounded(w, to_code=to_code if name == "middle" else torch.round)
    )
    report = compare(model, candidate, tokens(), precision="int4")
    assert (report.verdict, report.culprit.tensor) == ("different", "middle.weight")
    assert cause in report.cause


class Int8Linear(nn.Module):
    def __init__(self, layer, to_code=torch.round):
        super().__init__()
        weight, self.bias, self.to_code = layer.weight.detach(), layer.bias, to_code
        self.register_buffer("scale", weight.abs().amax(1) / 127)
        self.register_buffer("codes", (weight / self.scale[:, None]).round().to(torch.int8))

    def forward(self, x):
        step = x.abs().max() / 127
        return F.linear(self.to_code(x / step) * step, self.codes.float()) * self.scale + self.bias


def test_a_layer_of_ones_own():
    model, x = network(), tokens()
    candidate = copy.deepcopy(model)
    for name in LINEARS:
        candidate.set_submodule(name, Int8Linear(model.get_submodule(name)))
    report = compare(model, candidate, x, precision="int8")
    assert report.verdict == "rounding", report
    candidate.middle.to_code = torch.floor
    report = compare(model, candidate, x, precision="int8")
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report
    assert "activations" in report.cause


def test_gptq_is_cleared_and_noise_of_its_size_is_not():
    model, mixing = network(), torch.randn(24, WIDTH)
    calibration, x = (torch.randn(n, 24) @ mixing + torch.randn(n, WIDTH) for n in (1024, 48))
    inputs = {"up": model[:1], "middle": model[:3], "down": model[:5]}
    candidate = with_weights(model, lambda name, w: gptq(w, inputs[name](calibration).detach()))
    report = compare(model, candidate, x, precision="int4")
    assert report.verdict == "rounding", report
    assert "3 calibrated" in str(report)
    weight = model.middle.weight.data
    candidate.middle.weight.data = rounded(weight + 0.015 * torch.randn_like(weight))
    assert compare(model, candidate, x, precision="int4").culprit.module == "middle"


def smoothed(model, fold):
    scales = torch.rand(WIDTH) * 1.5 + 0.5
    candidate = with_weights(model, lambda name, w: rounded(w * scales if name == "down" else w))
    fold(candidate.inner, scales)
    return candidate


def divide(norm, scales):
    norm.weight.data /= scales
    norm.bias.data /= scales


def test_smoothing_is_cleared_if_the_scales_cancel():
    model, x = network(), tokens()
    report = compare(model, smoothed(model, divide), x, precision="int4")
    assert report.verdict == "rounding", report
    assert "1 smoothed" in str(report)
    report = compare(
        model, smoothed(model, lambda norm, s: divide(norm, 1 / s)), x, precision="int4"
    )
    assert (report.verdict, report.culprit.module) == ("different", "down"), report


@pytest.mark.parametrize("factor", [0.97, 1.03])
def test_one_wrong_factor_in_a_smoothed_layer(factor):
    model = network()
    candidate = smoothed(model, divide)
    candidate.down.weight.data *= factor
    report = compare(model, candidate, tokens(), precision="int4")
    assert (report.verdict, report.culprit.module) == ("different", "down"), report


def test_a_wrong_scale_before_a_smoothed_layer_is_not_put_down_to_it():
    model = network()
    candidate = smoothed(model, divide)
    candidate.middle.weight.data[WIDTH // 2 :] *= 1.2
    candidate.middle.bias.data[WIDTH // 2 :] *= 1.2
    report = compare(model, candidate, tokens(), precision="int4")
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ["middle", "down"])
def test_a_wrong_scale_that_hardly_moves_the_next_output_is_no_smoothing(name, axis):
    model = network()
    # Outliers, in channels that the fault leaves alone, make up most of each output.
    model.up.bias.data[0] = model.middle.bias.data[0] = model.down.bias.data[0] = 300
    candidate = with_weights(model, lambda _, weight: rounded(weight))
    candidate.get_submodule(name).weight.data.chunk(2, axis)[1].mul_(1.2)
    report = compare(model, candidate, tokens(), precision="int4")
    assert (report.verdict, report.culprit.module) == ("different", name), report


def test_a_broken_layer_is_blamed_and_not_the_one_whose_scales_it_should_undo():
    model, x, scales = network(), tokens(), torch.rand(2 * WIDTH) * 1.5 + 0.5
    model.act, factors = nn.ReLU(), {"up": 1 / scales[:, None], "middle": scales, "down": 1}
    candidate = with_weights(model, lambda name, weight: rounded(weight * factors[name]))
    candidate.up.bias.data /= scales
    assert (report := compare(model, candidate, x, precision="int4")).passed, report
    candidate.middle.weight.data = candidate.middle.weight.data.roll(1, 1)
    assert compare(model, candidate, x, precision="int4").culprit.module == "middle"


class OnePlusNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape) * (1 + self.weight)


def test_smoothing_into_a_norm_that_adds_one():
    model, x = network(), tokens()
    model.inner = OnePlusNorm(WIDTH)
    model.inner.weight.data.normal_(0, 0.3)
    right = smoothed(model, lambda norm, s: norm.weight.data.add_(1).div_(s).sub_(1))
    assert compare(model, right, x, precision="int4").verdict == "rounding"
    assert compare(model, smoothed(model, divide), x, precision="int4").verdict == "different"


def test_a_declared_float_precision():
    model, x = network(), tokens()
    half = copy.deepcopy(model).bfloat16()

    def hidden(x):
        return F.linear(x.bfloat16(), model.up.weight.bfloat16(), model.up.bias.bfloat16()).float()

    assert compare(model.up, hidden, x, backward=False).verdict == "imprecise"
    assert compare(model.up, hidden, x, backward=False, precision="bfloat16").verdict == "rounding"
    assert compare(model, half, x, precision=torch.bfloat16).verdict == "rounding"


def test_an_unknown_precision_is_refused():
    with pytest.raises(Error, match="int4"):
        compare(torch.sin, torch.sin, torch.ones(2), precision="q4")


def test_one_layer_that_rounds_at_random_is_not_taken_for_calibrated():
    def at_random(codes):
        return (codes + torch.rand_like(codes)).floor().clamp(0, 15)

    model = network()
    candidate = with_weights(
        model, lambda name, w: rounded(w, to_code=at_random if name == "middle" else torch.round)
    )
    report = compare(model, candidate, tokens(), precision="int4")
    assert (report.verdict, report.culprit.module) == ("different", "middle"), report
    page = report._repr_html_()
    assert "Quantised layers" in page
    assert "starts in middle" in page


class PerToken(nn.Linear):
    """Quantises each token to int8 with a scale of its own."""

    rounding = staticmethod(torch.round)

    def forward(self, x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        return F.linear(self.rounding(x / scale) * scale, self.weight, self.bias)


def per_row(_, weight):
    return Grid(NAMED["int8"], (1, 0)).nearest(weight)


@pytest.mark.parametrize(
    ("rounding", "cause"), [(torch.round, None), (torch.floor, "moved down"), (torch.ceil, "up")]
)
def test_activations_that_are_rounded_one_way(rounding, cause):
    model, x = network(), tokens()
    candidate = with_weights(model, per_row)
    for name in LINEARS:
        candidate.get_submodule(name).__class__ = PerToken
    candidate.down.rounding = rounding
    report = compare(model, candidate, x, precision="int8")
    assert report.verdict == ("different" if cause else "rounding"), report
    assert not cause or (report.culprit.module == "down" and cause in report.cause), report


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("float8_e4m3fn", lambda w: w.to(torch.float8_e4m3fn).float()),
        ("float8_e5m2", lambda w: w.to(torch.float8_e5m2).float()),
        ("float8_e4m3fn", lambda w: (w * 512).to(torch.float8_e4m3fn).float() / 512),
        ("int8", Grid(NAMED["int8"], (0, 0), power_of_two=True).nearest),
        ("int8", Grid(NAMED["int8"], (1, 0), power_of_two=True).nearest),
    ],
)
def test_no_scale_or_a_power_of_two(name, change):
    model, x = network(), tokens()
    candidate = with_weights(model, lambda _, weight: change(weight))
    assert (report := compare(model, candidate, x, precision=name)).verdict == "rounding", report
    candidate.middle.weight.data *= 1.2
    assert compare(model, candidate, x, precision=name).culprit.module == "middle"


@pytest.mark.parametrize(
    "build", [lambda: nn.TransformerEncoderLayer(64, 4, 128, 0.0), lambda: nn.LSTM(64, 32)]
)
def test_matrices_that_are_not_called_weight(build):
    model, x = build().eval(), torch.randn(48, 1, 64)
    candidate = copy.deepcopy(model)
    matrices = [weight for weight in candidate.parameters() if weight.ndim == 2]
    for matrix in matrices:
        matrix.data = per_row(None, matrix.data)
    assert (report := compare(model, candidate, x, precision="int8")).verdict == "rounding", report
    matrices[0].data *= 1.03
    assert compare(model, candidate, x, precision="int8").verdict == "different"


def test_the_base_model_was_quantised_and_not_the_tuned_one():
    model, x = network(), tokens()
    candidate = with_weights(model, lambda _, weight: rounded(weight))
    for layer in map(model.get_submodule, LINEARS):
        change = torch.randn(layer.out_features, 8) @ torch.randn(8, layer.in_features)
        layer.weight.data += 0.05 * layer.weight.std() * change / change.std()
    assert not compare(model, candidate, x, precision="int4").passed


def test_a_column_of_zeros_is_no_overflow():
    model = network()
    candidate = with_weights(model, lambda _, weight: Grid(NAMED["int4"], (1, 0)).nearest(weight))
    candidate.middle.weight.data[:, -1] = 0
    assert "columns 255:256" in compare(model, candidate, tokens(), precision="int4").cause
