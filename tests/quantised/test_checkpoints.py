"""Quantised state against float state, without a run."""

import json

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.quantised.quantisers import QUANTISERS, gptq, quantised
from closecall import compare_stages, compare_state
from tests.quantised.models import LINEARS, WIDTH, network, tokens

pytestmark = pytest.mark.filterwarnings("ignore")
GROUP = 32


@pytest.mark.slow
@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_a_live_model_and_its_file(tmp_path, quantiser):
    model = network()
    candidate = quantised(model, tokens(), quantiser)
    torch.save(candidate.state_dict(), tmp_path / "small.pt")
    for side in (candidate, tmp_path / "small.pt"):
        report = compare_state(model, side, trust="torchao" in quantiser)
        assert report.verdict == "rounding", report
    model.middle.weight.data *= 1.1
    report = compare_state(model, candidate)
    assert (report.verdict, report.culprit.tensor) == ("different", "middle.weight"), report
    assert "scale is wrong" in report.cause


@pytest.mark.slow
def test_stages_without_inputs():
    model, x = network(), tokens()
    stages = {"quantise": lambda model: quantised(model, x, "quanto int8").state_dict()}
    assert compare_stages(model, stages).verdict == "rounding"
    stages["rescale"] = lambda state: state | {"up.weight._scale": 1.1 * state["up.weight._scale"]}
    assert compare_stages(model, stages).culprit.stage == "rescale"


def on_grid(weight, like=None):
    """Unsigned codes, and a scale and a zero point for each group of `like`."""
    low, high = (weight if like is None else like).view(len(weight), -1, GROUP).aminmax(dim=2)
    scale = ((high - low) / 15).half().float()
    zero = (-low / scale).round().clamp(1, 15)
    steps = weight.view(len(weight), -1, GROUP) / scale[..., None] + zero[..., None]
    return steps.round().clamp(0, 15).flatten(1).int(), scale.half(), zero.int()


def packed(codes, order=range(8)):
    groups = codes.reshape(len(codes), -1, 8)[..., list(order)]
    return (groups << torch.arange(0, 32, 4)).sum(-1).int()


def as_gptq(weight, less=1):
    codes, scale, zero = on_grid(weight)
    groups = torch.arange(weight.shape[1], dtype=torch.int32) // GROUP
    parts = {"qweight": packed(codes).T, "qzeros": packed(zero.T - less), "g_idx": groups}
    return parts | {"scales": scale.T}


def as_awq(weight, order=(0, 2, 4, 6, 1, 3, 5, 7)):
    codes, scale, zero = on_grid(weight)
    return {"qweight": packed(codes.T, order), "qzeros": packed(zero.T, order), "scales": scale.T}


def stored(state, layout):
    state = dict(state)
    for name in LINEARS:
        parts = layout(state.pop(f"{name}.weight"))
        state |= {f"{name}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    return state


def folder(path, state, **config):
    path.mkdir()
    save_file(state, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"width": WIDTH, **config}))
    return path


def test_gptq_folders_and_the_version_of_their_zero_points(tmp_path):
    state = network().state_dict()
    floats, settings = folder(tmp_path / "floats", state), {"quant_method": "gptq", "bits": 4}
    first = folder(tmp_path / "first", stored(state, as_gptq), quantization_config=settings)
    report = compare_state(floats, first)
    assert report.verdict == "rounding", report
    assert "int4 in groups of 32" in str(report)
    assert compare_state(first, first).verdict == "identical"
    settings["checkpoint_format"] = "gptq_v2"
    second = folder(tmp_path / "second", stored(state, as_gptq), quantization_config=settings)
    assert "zero point" in compare_state(floats, second).cause


def test_awq_and_its_order():
    state = network().state_dict()
    assert compare_state(state, stored(state, as_awq)).verdict == "rounding"
    assert compare_state(stored(state, as_gptq), stored(state, as_awq)).passed
    report = compare_state(state, stored(state, lambda weight: as_awq(weight, range(8))))
    assert report.verdict == "different"
    changed = stored(state, as_awq) | {"up.bias": state["up.bias"] + 0.01}
    assert compare_state(state, changed).culprit.tensor == "up.bias"


@pytest.mark.parametrize("conv1d", [False, True])
def test_a_square_weight_is_stored_like_its_neighbours(conv1d):
    """GPT-2's blocks have Conv1D layers, whose weights are transposed, and its head is a Linear."""
    rows = {"block.square": WIDTH, "block.wide": 3 * WIDTH, "head": 64}
    weights = {name: torch.randn(count, WIDTH) for name, count in rows.items()}
    floats = {f"{n}.weight": w.T if conv1d and n != "head" else w for n, w in weights.items()}

    def small():
        return {f"{n}.{part}": t for n, w in weights.items() for part, t in as_gptq(w).items()}

    assert (report := compare_state(floats, small())).verdict == "rounding", report
    weights["block.square"] = weights["block.square"].T.contiguous()
    assert compare_state(floats, small()).cause == "block.square.weight: it is transposed."


def test_a_damaged_layout_is_not_passed():
    state = network().state_dict()
    small = stored(state, as_gptq)
    report = compare_state(state, small | {"up.g_idx": small["up.g_idx"] + 100})
    assert report.verdict == "inconclusive"
    assert "could not be dequantised" in str(report)


def test_calibration_is_assumed_of_most_weights_but_not_of_one():
    state = network().state_dict()

    def calibrated(weight):
        inputs = torch.randn(512, 24) @ torch.randn(24, weight.shape[1])
        return as_gptq(gptq(weight, inputs + 3 * torch.randn_like(inputs)))

    small = stored(state, calibrated)
    report = compare_state(state, small)
    assert report.verdict == "rounding", report
    assert "Assumes a calibrated method" in str(report).replace("\n", " ")
    one = stored(state, as_gptq) | {name: t for name, t in small.items() if name.startswith("up.")}
    assert compare_state(state, one).verdict == "inconclusive"


@pytest.mark.parametrize(("power", "factor"), [(1, 1), (-1, 1), (0, 1), (1, 1.1)])
def test_smoothing_passes_only_if_it_cancels(power, factor):
    model, scales = network(), torch.rand(WIDTH) * 1.5 + 0.5
    model.inner.bias.data.normal_()
    state = model.state_dict()
    smoothed = state | {
        name: state[name] / scales**power for name in ("inner.weight", "inner.bias")
    }
    smoothed["down.weight"] = state["down.weight"] * scales * factor
    report = compare_state(state, stored(smoothed, as_awq))
    assert report.verdict == ("rounding" if power == factor == 1 else "different"), report


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK"])
def test_compressed_tensors(scheme):
    from compressed_tensors import compressors, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    settings = quantization.preset_name_to_scheme(scheme, ["Linear"])

    def compress(weight):
        size = {"group": (1, 128), "channel": (1, weight.shape[1]), "block": (128, 128)}
        rows, columns = size.get(settings.weights.strategy, weight.shape)
        rows = min(rows, len(weight))
        blocks = weight.view(-1, rows, weight.shape[1] // columns, columns)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings.weights)
        packs = "W4" in scheme
        kind = "PackedQuantizationCompressor" if packs else "NaiveQuantizationCompressor"
        parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        return getattr(compressors, kind).compress(parts, settings)

    state = network().state_dict()
    small = stored(state, compress)
    report = compare_state(state, small)
    assert report.verdict == "rounding", report
    small["middle.weight_scale"] *= 1.1
    assert compare_state(state, small).culprit.tensor == "middle.weight"
