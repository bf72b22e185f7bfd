"""What saves memory on large weights must change no answer."""

import copy

import pytest
import torch
from torch import nn

import closecall
from closecall.align.weights import Relation, relate
from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow import piecewise, routine
from closecall.shadow.memory import ShadowMemory


def language_model(bias):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(300, 16), nn.Tanh(), nn.Linear(16, 300, bias=bias))


@pytest.mark.parametrize("bias", [True, False])
def test_a_table_widened_in_pieces_gives_the_same_exact_values(bias, monkeypatch):
    reference = language_model(bias)
    candidate, ids = copy.deepcopy(reference).bfloat16(), torch.randint(300, (2, 9))
    whole = closecall.compare(reference, candidate, ids)
    monkeypatch.setattr(piecewise, "_PIECE", 1000)
    monkeypatch.setattr(piecewise, "block_length", lambda _: 0)
    pieces = closecall.compare(reference, candidate, ids)
    assert pieces.verdict == whole.verdict == "rounding"
    assert "every op has a float64 shadow" in str(pieces)
    assert [t.candidate_error for t in pieces.tensors] == pytest.approx(
        [t.candidate_error for t in whole.tensors]
    )
    assert not closecall.compare(reference, lambda i: candidate(i) * 1.0001, ids).passed


def test_no_run_widens_a_whole_table(monkeypatch):
    monkeypatch.setattr(piecewise, "_PIECE", 1000)
    monkeypatch.setattr(routine, "CACHED_ELEMENTS", 0)
    widened, exact = [], ShadowMemory.exact

    def noting(memory, tensor):
        widened.append((bool(memory.perturber), tensor.numel()))
        return exact(memory, tensor)

    monkeypatch.setattr(ShadowMemory, "exact", noting)
    table, ids = language_model(False)[0], torch.arange(18)
    report = closecall.compare(
        lambda i: table(i) * 3, lambda i: table(i) * 3 + 1e4 - 1e4, ids, backward=False
    )
    assert report.verdict == "imprecise"
    assert any(perturbed for perturbed, _ in widened)
    assert max(size for _, size in widened) < table.weight.numel()


def test_a_rounded_weight_that_the_call_updates_leaves_the_finer_one_alone():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.randn(300, 300), requires_grad=False)

        def forward(self, x):
            before = self.mean[7] * x
            self.mean[:9].mul_(0.5)
            return before + self.mean[7] + self.mean[20]

    reference = Averaging()
    candidate, kept = copy.deepcopy(reference).half(), reference.mean.clone()
    assert closecall.compare(reference, candidate, torch.randn(300)).verdict == "rounding"
    assert reference.mean.equal(kept)
    assert candidate.mean.equal(kept.half())


def test_sides_share_a_saved_copy_only_if_every_bit_is_equal():
    first = torch.randn(300, 300)
    twin, other = first.clone(), first.clone()
    other[-1, -1] += 1
    snapshots = [Snapshot([], [tensor]) for tensor in (first, twin, other)]
    assert snapshots[0].before(first) is snapshots[1].before(twin)
    expected = other.clone()
    for snapshot, tensor in zip(snapshots, (first, twin, other), strict=True):
        tensor.zero_()
        snapshot.restore()
    assert other.equal(expected)
    assert first.equal(twin)
    assert not first.equal(other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_other_element_in_the_last_block_is_other_state(dtype):
    weight = torch.randn(400, 400)
    cast = weight.to(dtype, copy=True).T.contiguous().T
    assert relate(weight, cast) is not Relation.DIFFERS
    cast[-1, -1] += 1
    assert relate(weight, cast) is Relation.DIFFERS
