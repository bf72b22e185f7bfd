"""Each kind of damage is planted at random, and must be named back."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from closecall import compare_state
from tests.state.models import cloned, explanations, weights

quick = settings(max_examples=12, derandomize=True, deadline=None, database=None)
FLOATS = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])
HALVES = st.sampled_from([torch.bfloat16, torch.float16])
SEEDS = st.integers(0, 2**31)
SIZES = st.integers(4, 12).map(lambda half: 2 * half)
STATES = st.builds(weights, SEEDS, SIZES, SIZES, FLOATS)
SINGLES = st.builds(weights, SEEDS, SIZES, SIZES)
NAME, OTHER = "layers.1.weight", "layers.2.weight"


def put(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def noise(tensor):
    generator = torch.Generator().manual_seed(2**40 + 977)
    return torch.randn(tensor.shape, generator=generator).to(tensor.dtype)


DAMAGE = {
    "zeroed": torch.zeros_like,
    "partly zeroed": lambda w: put(w, slice(2, 5), 0),
    "as pruning does": lambda w: w * (w.abs() > 0.5),
    "filled with a constant, 3": lambda w: torch.full_like(w, 3),
    "turned to NaN in 1 of": lambda w: put(w, (1, 2), torch.nan),
    "turned to infinity": lambda w: put(w, 3, torch.inf),
    "scaled by 0.5": lambda w: w / 2,
    "scaled by -1": lambda w: -w,
    "scaled by 1.3": lambda w: w * 1.3,
    "shifted by": lambda w: w + 1,
    "scaled and shifted": lambda w: 2 * w + 1,
    "rows scaled": lambda w: w * torch.arange(1, len(w) + 1)[:, None],
    "columns scaled": lambda w: w * torch.arange(1, w.shape[1] + 1),
    "clamped": lambda w: w.clamp(-0.5, 0.5),
    "quantised": lambda w: (w * 2).round() / 2,
    "transposed": lambda w: w.T.contiguous(),
    "reshaped": lambda w: w.flatten(),
    "cut from": lambda w: w[:-1],
    "padded from": lambda w: torch.cat([w, noise(w)]),
    "rows permuted: reversed": lambda w: w.flip(0),
    "rows permuted: rolled by 1": lambda w: w.roll(1, 0),
    "rows permuted: 2 blocks": lambda w: torch.cat(w.chunk(2)[::-1]),
    "rows permuted: interleaved": lambda w: torch.cat([w[::2], w[1::2]]),
    "columns permuted": lambda w: w.roll(3, 1),
    "elements permuted": lambda w: w.flatten()[noise(w).flatten().argsort()].view_as(w),
    "one element changed, at [2, 3]": lambda w: put(w, (2, 3), 9.0),
    "in rows 1": lambda w: put(w, 1, noise(w)[1]),
    "byte order": lambda w: (
        w.view(torch.uint8).view(-1, w.itemsize).flip(1).view(w.dtype).view_as(w)
    ),
    "unrelated": noise,
    "changed by": lambda w: w + noise(w) / 10,
}


@pytest.mark.parametrize("words", DAMAGE)
@quick
@given(STATES)
def test_damage_to_one_tensor_is_named(words, state):
    report = compare_state(state, state | {NAME: DAMAGE[words](state[NAME])})
    assert report.verdict == "different"
    assert (report.culprit.phase, report.culprit.tensor) == ("state", NAME)
    assert list(explanations(report)) == [NAME]
    assert words in explanations(report)[NAME]


@pytest.mark.parametrize("words", ["zeroed", "scaled by 0.5", "transposed", "columns permuted"])
@quick
@given(SINGLES, HALVES)
def test_a_cast_hides_no_damage(words, state, dtype):
    damaged = state | {NAME: DAMAGE[words](state[NAME])}
    report = compare_state(state, {name: tensor.to(dtype) for name, tensor in damaged.items()})
    assert (report.verdict, report.culprit.tensor) == ("different", NAME)
    assert words in explanations(report)[NAME]


@quick
@given(STATES, FLOATS)
def test_a_pure_cast_is_rounding_in_both_directions(state, dtype):
    cast = {name: tensor.to(dtype) for name, tensor in state.items()}
    expected = "identical" if state[NAME].dtype == dtype else "rounding"
    assert compare_state(state, cast).verdict == expected
    assert compare_state(cast, state).verdict == expected


@quick
@given(SINGLES, HALVES)
def test_a_hidden_downcast_is_imprecise(state, dtype):
    report = compare_state(state, state | {NAME: state[NAME].to(dtype).float()})
    assert report.verdict == "imprecise"
    assert report.to_dict()["bits_lost"] == {torch.bfloat16: 16, torch.float16: 13}[dtype]


@settings(quick, max_examples=60)
@given(SINGLES, FLOATS, st.integers(0, 63), st.integers(0, 15))
def test_no_flipped_bit_passes_for_rounding(state, dtype, element, bit):
    cast = {name: tensor.to(dtype, copy=True) for name, tensor in state.items()}
    cast[NAME].view(-1)[element:].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert not compare_state(state, cast).passed


@quick
@given(STATES)
def test_swaps_and_copies_name_the_other_tensor(state):
    swapped = compare_state(state, state | {NAME: state[OTHER], OTHER: state[NAME]})
    assert explanations(swapped) == {NAME: f"swapped with {OTHER}", OTHER: f"swapped with {NAME}"}
    copied = compare_state(state, state | {NAME: state[OTHER].clone()})
    assert explanations(copied) == {NAME: f"copied from {OTHER}"}


@quick
@given(STATES, st.integers(-7, 7).filter(bool))
def test_a_wrong_offset_is_measured(state, shift):
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    parts = flat.split([tensor.numel() for tensor in state.values()])
    views = {name: part.view_as(state[name]) for name, part in zip(state, parts, strict=True)}
    own = views[NAME]
    moved = flat.as_strided(own.shape, own.stride(), own.storage_offset() + shift).clone()
    explanation = explanations(compare_state(views, cloned(views) | {NAME: moved}))[NAME]
    assert explanation.startswith("read at a wrong offset")
    assert f"read {abs(shift)} element" in explanation
    assert ("layers.1.bias" if shift > 0 else "layers.0.bias") in explanation


@quick
@given(STATES)
def test_misplaced_bytes_are_traced_to_their_sources(state):
    both = torch.cat([state["layers.0.weight"], state[OTHER]])
    half = len(both) // 4
    explanation = explanations(compare_state(state, state | {NAME: both[half:-half].clone()}))[NAME]
    assert explanation == f"holds foreign data: bytes of layers.0.weight, then bytes of {OTHER}"


@quick
@given(STATES, st.sampled_from([0, 1]))
def test_splitting_and_fusing(state, axis):
    first, second = state[NAME].tensor_split([3], axis)
    split = {name: tensor for name, tensor in state.items() if name != NAME}
    split |= {"b": second, "a": first}
    assert explanations(compare_state(state, split)) == {
        NAME: f"split into a, b, along axis {axis}"
    }
    assert explanations(compare_state(split, state)) == {
        "a": f"fused into {NAME}, along axis {axis}, as part 1 of 2",
        "b": f"fused into {NAME}, along axis {axis}, as part 2 of 2",
    }


@quick
@given(STATES, st.randoms(use_true_random=False))
def test_renamed_tensors_are_found_by_value(state, random):
    order = random.sample(list(state), len(state))
    renamed = {f"t{turn}": state[name].clone() for turn, name in enumerate(order)}
    report = compare_state(state, renamed)
    assert report.verdict == "different"
    assert explanations(report) == {name: f"renamed to t{turn}" for turn, name in enumerate(order)}
    names = dict(zip(renamed, order, strict=True))
    assert compare_state(state, renamed, names=names).verdict == "identical"


@quick
@given(STATES)
def test_missing_and_extra(state):
    fewer = {name: tensor for name, tensor in state.items() if name != NAME}
    assert explanations(compare_state(state, fewer)) == {NAME: "missing"}
    assert explanations(compare_state(fewer, state)) == {NAME: "extra"}
