"""`compare_state` on modules and dicts."""

import copy
import json

import numpy as np
import pytest
import torch
from torch import nn

from closecall import Error, compare_state
from closecall.judge.weights import judge_state
from tests.state.models import cloned, explanations, net, weights


def test_a_loader_that_copies_only_the_first_view_of_a_flat_buffer():
    torch.manual_seed(0)
    model = nn.ModuleDict({"conv": nn.Conv2d(3, 8, 3), "rnn": nn.GRU(256, 50, bidirectional=True)})
    loaded = copy.deepcopy(model)
    flat = nn.utils.parameters_to_vector(model.rnn.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.rnn.parameters())
    faulty = torch.zeros_like(flat)
    first = model.rnn.weight_ih_l0.numel()
    faulty[:first] = flat[:first]
    faulty[first + 100 : first + 316] = model.conv.weight.detach().flatten()
    faulty[first : first + 100] = flat[500:600]
    nn.utils.vector_to_parameters(faulty, loaded.rnn.parameters())

    report = compare_state(model, loaded)

    assert (report.verdict, report.culprit.tensor) == ("different", "rnn.weight_hh_l0")
    explained = explanations(report)
    assert len(explained) == 7
    assert "bytes of rnn.weight_ih_l0" in explained["rnn.weight_hh_l0"]
    assert explained.pop("rnn.weight_hh_l0").endswith("then bytes of conv.weight, then zeros")
    assert set(explained.values()) == {"zeroed"}
    assert "All 7 are views at a non-zero offset of one storage" in report.cause
    assert "rnn.weight_ih_l0, at offset 0, is intact" in report.cause


def test_three_hundred_tensors_with_one_explanation_take_one_line():
    state = weights(layers=150)
    changed = {name: tensor.half() for name, tensor in state.items()}
    changed["layers.70.bias"] = torch.zeros(12).half()
    report = compare_state(state, changed)
    assert report.culprit.tensor == "layers.70.bias"
    assert "299 tensors: cast from float32 to float16" in report.cause
    assert len(str(report).splitlines()) < 15


@pytest.mark.parametrize(
    ("part", "trait"), [("bias", "have names that end in bias"), ("layers.1.", "are in layers.1")]
)
def test_what_damaged_tensors_share(part, trait):
    state = weights()
    report = compare_state(state, {n: 2 * t if part in n else t for n, t in state.items()})
    assert f"They, and only they, {trait}." in report.cause


def test_a_module_equals_its_state_dict_and_a_snapshot_of_it():
    model = net()
    for state in (model.state_dict(), cloned(model.state_dict())):
        for report in (compare_state(model, state), compare_state(state, model)):
            assert report.verdict == "identical"
            assert any("phase" in note for note in report.notes)


def test_modules_compare_non_persistent_buffers_and_ties():
    model, other = net(), net()
    other.phase.zero_()
    other.head.weight = nn.Parameter(other.head.weight.detach().clone())
    assert explanations(compare_state(model, other)) == {
        "head.weight": "tie lost: it no longer shares memory with embed.weight",
        "phase": "zeroed",
    }
    assert explanations(compare_state(other, model))["head.weight"].startswith("newly tied")


def test_lost_aliasing():
    whole = torch.randn(6, 4)
    state = {"whole": whole, "top": whole[:2]}
    assert explanations(compare_state(state, cloned(state)))["top"].startswith("aliasing lost")


def test_a_cast_of_a_tied_model_is_rounding_with_a_limit():
    state = net().state_dict()
    halved = {n: t.bfloat16() if t.is_floating_point() else t for n, t in state.items()}
    for report in (compare_state(net(), net().bfloat16()), compare_state(state, halved)):
        assert report.verdict == "rounding"
        assert report.to_dict()["detection_limit"] == 2**-7


RAMP = torch.linspace(0.1, 1.9, 50)


@pytest.mark.parametrize(
    ("old", "new", "verdict", "words"),
    [
        (RAMP * 1e5, (RAMP * 1e5).half(), "imprecise", "overflowed"),
        (RAMP * 1e-8, (RAMP * 1e-8).half(), "imprecise", "underflowed"),
        (RAMP, (RAMP.view(torch.int32) & -65536).view(RAMP.dtype).bfloat16(), "rounding", "trunc"),
        (RAMP.half(), RAMP.bfloat16(), "rounding", "bfloat16"),
        (RAMP.half(), RAMP.half().view(torch.bfloat16), "different", "bits read as"),
        (RAMP, RAMP.nextafter(RAMP + 1), "inconclusive", "1 ulp"),
        (RAMP, (RAMP * 1.002).bfloat16(), "inconclusive", "rounding could"),
        (RAMP, RAMP * 1.0000001, "inconclusive", "rounding could"),
        (RAMP, RAMP * 1.0001, "different", "scaled by 1.0001"),
        (torch.ones(50), 1 + RAMP / 1000, "inconclusive", "once rounded"),
        (torch.tensor(0.999), torch.tensor(1.0), "different", "changed from"),
        (RAMP, RAMP.long(), "different", "cannot hold"),
        (torch.arange(600), torch.arange(600).bfloat16(), "different", "cannot hold"),
        (torch.arange(600), torch.arange(600).int(), "rounding", "exactly"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "different", "changed"),
        (torch.tensor([True, False]), torch.tensor([True, True]), "different", "filled"),
        (torch.tensor([0.0, 1]), torch.tensor([-0.0, 1]), "rounding", "sign of a zero"),
        (RAMP, RAMP.to(torch.float8_e4m3fn), "rounding", "float8"),
        (
            *(w.view(1, 2, 5, 5).to(torch.float8_e5m2) for w in (RAMP, RAMP.flip(0))),
            "different",
            "permuted",
        ),
        (RAMP * 1j, RAMP * 2j, "different", "scaled by 2"),
        (torch.eye(4).to_sparse(), torch.eye(4) * 3, "different", "scaled by 3"),
        (RAMP, RAMP.to("meta"), "inconclusive", "no values"),
        (torch.empty(0, 3), torch.empty(0, 4), "different", "reshaped"),
        (RAMP.view(5, 10), RAMP.view(10, 5), "different", "where a transpose"),
        (RAMP.view(5, 10), RAMP.view(5, 10).T.reshape(5, 10), "different", "in memory"),
        (RAMP.view(1, 2, 5, 5), RAMP.view(1, 2, 5, 5).flip(2, 3), "different", "flipped"),
    ],
)
def test_borderline_tensors(old, new, verdict, words):
    report = compare_state({"w": old}, {"w": new})
    assert report.verdict == verdict
    assert words in explanations(report)["w"]
    json.dumps(report.to_dict(), allow_nan=False)


def test_equal_bits_are_identical_whatever_the_layout():
    values = torch.tensor([[torch.nan, 1], [2, torch.inf]])
    assert compare_state({"w": values}, {"w": values.T.contiguous().T}).verdict == "identical"
    assert compare_state({"w": values}, {"w": values.numpy()}).verdict == "identical"


def test_damage_is_found_in_the_last_block_of_a_large_tensor():
    large = torch.randn(3, 100_000)
    damaged = large.clone()
    damaged[2, -5:] = 0
    assert "from [2, 99995] to the end" in explanations(compare_state([large], [damaged]))["0"]


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_wrapper_prefixes_are_noted_and_ignored(prefix):
    state = weights()
    wrapped = {prefix + name: tensor for name, tensor in state.items()}
    for report in (compare_state(state, wrapped), compare_state(wrapped, state)):
        assert report.verdict == "identical"
        assert prefix in report.notes[0]


def test_damage_is_found_among_renamed_tensors():
    state = weights()
    renamed = {name.replace("layers", "blocks"): tensor for name, tensor in state.items()}
    renamed["blocks.1.bias"] = torch.zeros(12)
    renamed["blocks.2.weight"] = renamed["blocks.2.weight"].T
    explained = explanations(compare_state(state, renamed))
    assert explained["layers.1.bias"] == "renamed and zeroed; now blocks.1.bias"
    assert explained["layers.2.weight"] == "renamed and transposed; now blocks.2.weight"


def test_stacked_experts():
    experts = {f"expert{number}": torch.randn(4, 6) for number in range(3)}
    explained = explanations(compare_state(experts, {"all": torch.stack(list(experts.values()))}))
    assert explained["expert1"] == "fused into all, stacked, as part 2 of 3"


def test_extra_state_counts():
    old, new = ({"w": RAMP, "_extra_state": {"scale": scale}} for scale in (1, 2))
    report = compare_state(old, new)
    assert (report.verdict, report.culprit.tensor) == ("different", "_extra_state.scale")


def test_bare_arrays_get_statistics_and_no_verdict_from_noise():
    random = np.random.default_rng(0)
    output = random.normal(size=(16, 32)).astype("float32")
    noisy = output + random.normal(size=output.shape).astype("float32") * 1e-4
    report = compare_state(output, noisy)
    assert report.verdict == "inconclusive"
    assert all(words in str(report) for words in ("ulp", "Worst elements", "all over the array"))
    noisy[:, -1] += 3
    report = compare_state(output, noisy)
    assert report.verdict == "different"
    assert "lie in columns 31" in str(report)


def test_judge_state_goes_by_the_references_names():
    finding = judge_state({"a.w": RAMP}, {"b.w": RAMP * 2}, {"b": "a"})
    assert [(tensor.name, tensor.detail) for tensor in finding.tensors] == [("a.w", "scaled by 2")]
    assert finding.cause == "a.w: scaled by 2."


@pytest.mark.parametrize(
    ("sides", "options", "words"),
    [
        ((3, {}), {}, "reference is a int"),
        (({}, nn.ReLU()), {}, "Neither side holds a tensor"),
        ((weights(), weights()), {"names": {"nowhere": "layers"}}, "no such tensor"),
        ((weights(), weights()), {"key": "ema"}, "no tensors under 'ema'"),
        ((weights(), weights()), {"key": 1}, "Give one key"),
        ((RAMP, weights()), {}, "Choose one with --key"),
        (({"a.b": RAMP, "a": {"b": RAMP}}, {"a.b": RAMP}), {}, "both spell a.b"),
    ],
)
def test_bad_arguments(sides, options, words):
    with pytest.raises(Error, match=words):
        compare_state(*sides, **options)


@pytest.mark.parametrize("tensor", [torch.empty(0), torch.full((9,), torch.nan)])
def test_a_state_without_a_single_number_is_no_pass(tensor):
    assert compare_state({"a": tensor}, {"a": tensor}).verdict == "inconclusive"
    beside = {"a": tensor, "b": torch.ones(2)}
    assert compare_state(beside, beside).verdict == "identical"


@pytest.mark.parametrize(
    ("name", "dtype", "verdict"),
    [
        ("exp_avg_sq", torch.float16, "imprecise"),
        ("exp_avg_sq", torch.bfloat16, "rounding"),
        ("running_var", torch.float16, "rounding"),
    ],
)
def test_a_second_moment_must_not_become_zero(name, dtype, verdict):
    values = torch.logspace(-10, 0, 64)
    sides = {f"state.0.{name}": values}, {f"state.0.{name}": values.to(dtype)}
    assert compare_state(*sides).verdict == verdict
