"""Weights that are fused, split, reshaped or permuted pair up, and so do their gradients."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from closecall import compare
from closecall.align.weights import Relation
from closecall.align.weights.matcher import match_all
from closecall.align.weights.tensors import TensorWeights


def matched(reference, candidate, effects=({}, {})):
    return match_all(TensorWeights((reference, candidate), effects), {}, trusted=())


@st.composite
def regroupings(draw):
    """The shapes of some parts, and a function that makes one tensor of them."""
    shape = draw(st.lists(st.integers(2, 5), min_size=1, max_size=3))
    axis, count = draw(st.integers(0, len(shape) - 1)), draw(st.integers(1, 9))
    how = draw(st.sampled_from(["stack", "cat", "heads"]))
    heads = draw(st.integers(2, 4)) if how == "heads" else 1
    lengths = [2 if how == "stack" else heads * draw(st.integers(2, 4)) for _ in range(count)]
    order = draw(st.permutations(range(len(shape) + (how == "stack"))))
    turn = draw(st.permutations(range(count)))

    def fuse(parts):
        parts = [parts[at] for at in turn]
        if how == "stack":
            return torch.stack(parts, axis).permute(order).contiguous()
        whole = torch.cat([part.unflatten(axis, (heads, -1)) for part in parts], axis + 1)
        return whole.flatten(axis, axis + 1).permute(order).contiguous()

    return [(*shape[:axis], length, *shape[axis + 1 :]) for length in lengths], fuse


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    regroupings(),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    st.booleans(),
    st.integers(0, 2**16),
)
def test_gradients_pair_as_their_weights_do(regrouping, dtype, swap, seed):
    (shapes, fuse), generator = regrouping, torch.Generator().manual_seed(seed)
    parts, gradients = ([torch.randn(s, generator=generator) for s in shapes] for _ in range(2))
    names, step = [f"part{at}" for at in range(len(parts))], -1 if swap else 1
    weights = dict(zip(names, parts, strict=True)), {"whole": fuse(parts).to(dtype)}
    (match,) = matched(*weights[::step])
    assert (match.relation is Relation.EQUAL) == (dtype is torch.float32)
    split, whole = match.sides[::step]
    given = dict(zip(names, gradients, strict=True))
    joined = whole.join(lambda _: fuse(gradients))
    assert split.join(given.get).equal(joined)
    assert all(part.equal(given[name]) for name, part in split.split(joined).items())
    weights[1]["whole"].view(-1)[seed % joined.numel()] += 1
    assert not matched(*weights[::step])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(2, 5), st.integers(1, 4), st.booleans(), st.randoms(use_true_random=False))
def test_zeros_pair_by_their_gradients(count, heads, swap, random):
    torch.manual_seed(0)
    gradients = {
        f"{layer}{part}": torch.randn(heads * 6) for layer in "ab" for part in range(count)
    }
    fused = {
        layer: torch.cat([gradients[f"{layer}{p}"].view(heads, 6) for p in range(count)], 1).ravel()
        for layer in "ab"
    }
    effects = dict(random.sample(list(gradients.items()), 2 * count)), fused
    effects = effects[:: -1 if swap else 1]
    found = matched(*({n: torch.zeros_like(g) for n, g in e.items()} for e in effects), effects)
    assert len(found) == 2
    for match in found:
        assert torch.equal(*(s.join(e.get) for s, e in zip(match.sides, effects, strict=True)))


def test_experts_with_interleaved_and_transposed_halves():
    torch.manual_seed(0)
    parts = {f"{expert}.{half}": torch.randn(6, 4) for expert in range(64) for half in "gu"}
    whole = torch.stack(list(parts.values())).view(64, 2, 6, 4).permute(0, 3, 2, 1).flatten(2)
    (match,) = matched(parts, {"all": whole})
    assert match.sides[0].join(parts.get).equal(whole)


def test_a_look_up_reads_only_the_tensors_that_may_match(monkeypatch):
    torch.manual_seed(0)
    old = {f"a{at}": nn.Linear(8, 8).weight.data for at in range(300)}
    new = {f"b{name}": old[name].T.bfloat16() for name in reversed(old)}
    read, relation = [], TensorWeights.relation
    monkeypatch.setattr(TensorWeights, "relation", lambda *a: read.append(a) or relation(*a))
    assert [match.sides[1].names for match in matched(old, new)] == [(f"b{n}",) for n in old]
    assert len(read) == len(old)


def halved(tensor):
    return (tensor + tensor.detach()) / 2


class Part(nn.Linear):
    faulty = None

    def forward(self, x):
        weight, bias = (halved(p) if n == self.faulty else p for n, p in self.named_parameters())
        return nn.functional.linear(x, weight, bias)


class Split(nn.Module):
    """A Linear in parts, each of which has some rows of every head."""

    def __init__(self, whole, count, heads=1):
        super().__init__()
        self.heads, width = heads, whole.out_features // count
        self.parts = nn.ModuleList(Part(whole.in_features, width) for _ in range(count))
        for at, part in enumerate(self.parts):
            for own, all_ in zip(part.parameters(), whole.parameters(), strict=True):
                own.data.copy_(all_.data.unflatten(0, (heads, count, -1))[:, at].flatten(0, 1))

    def forward(self, x):
        return torch.cat([p(x).unflatten(-1, (self.heads, -1)) for p in self.parts], -1).flatten(-2)


def split_model(heads=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 48), nn.Tanh(), nn.Linear(48, 4))
    nn.init.zeros_(model[0].bias)
    port = copy.deepcopy(model)
    port[0] = Split(model[0], 6, heads)
    return model, port, torch.randn(32, 16)


@pytest.mark.parametrize(("heads", "faulty"), [(1, "weight"), (4, "bias")])
def test_a_halved_gradient_in_one_of_six_parts(heads, faulty):
    model, port, x = split_model(heads)
    for sides in ((model, port), (port, model)):
        report = compare(*sides, x, backward=True)
        assert report.passed, report
    port[0].parts[4].faulty = faulty
    report = compare(model, port, x)
    assert (report.verdict, report.culprit.module) == ("different", "0.parts.4"), report
    assert report.culprit.phase == "backward"


def test_a_frozen_part():
    model, port, x = split_model()
    port[0].parts[2].weight.requires_grad_(False)
    for sides in ((model, port), (port, model)):
        report = compare(*sides, x)
        assert report.verdict == "different"
        assert "0.parts.2.weight" in report.culprit.tensor + report.cause
    # Masking those rows comes to the same, and the other parts are still compared.
    mask = (torch.arange(48) // 8 != 2)[:, None]
    model[0].forward = lambda x: nn.functional.linear(
        x, model[0].weight.where(mask, model[0].weight.detach()), model[0].bias
    )
    assert compare(model, port, x, backward=True).passed
    port[0].parts[4].faulty = "weight"
    assert compare(model, port, x).verdict == "different"


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_convolution_as_a_linear(channels_last):
    torch.manual_seed(0)
    conv, linear, x = nn.Conv2d(3, 8, 4), Part(48, 8), torch.randn(20, 3, 4, 4)

    def flat(tensor):
        return (tensor.movedim(1, -1) if channels_last else tensor).flatten(1)

    linear.load_state_dict({"weight": flat(conv.weight), "bias": conv.bias})
    linear.register_forward_pre_hook(lambda _, args: flat(*args))
    conv.register_forward_hook(lambda _, args, output: output.flatten(1))
    assert compare(conv, linear, x, backward=True).passed
    linear.faulty = "weight"
    report = compare(conv, linear, x)
    assert (report.verdict, report.culprit.phase) == ("different", "backward"), report
    linear.weight.requires_grad_(False)
    assert compare(conv, linear, x).verdict == "different"


class Reordered(Part):
    """Holds its rows head by head, where the original has them block by block."""

    def __init__(self, original, view):
        super().__init__(original.in_features, original.out_features)
        self.rows = torch.arange(self.out_features).view(view).transpose(1, 2).flatten()
        self.load_state_dict({name: p[self.rows] for name, p in original.named_parameters()})

    def forward(self, x):
        return super().forward(x)[:, self.rows.argsort()]


@pytest.mark.parametrize(("view", "renamed"), [((1, 3, 4, 4), False), ((4, 2, 6, 1), True)])
def test_rows_in_another_order(view, renamed):
    model, port, x = split_model()
    layer = Reordered(model[0], view)
    port[0] = nn.Sequential(layer) if renamed else layer
    report = compare(model, port, x, backward=True)
    assert report.passed, report
    for layer.faulty in ("weight", "bias"):
        report = compare(model, port, x)
        assert (report.verdict, report.culprit.phase) == ("different", "backward"), report
    layer.faulty, layer.rows = None, torch.arange(48)
    assert compare(model, port, x).verdict == "different"


def test_fresh_norms_whose_names_have_shifted():
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), *(m for _ in range(3) for m in (nn.BatchNorm1d(8), nn.Tanh()))]
    model = nn.Sequential(*layers)
    port = nn.Sequential(nn.Identity(), nn.Identity(), *copy.deepcopy(layers))
    report = compare(model, port, torch.randn(32, 8), backward=True)
    assert report.passed, report
