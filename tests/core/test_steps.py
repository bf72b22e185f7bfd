"""Steps that have moved, and steps that the other side has only inside a fused op."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import compare


def rotate(x):
    angles = (torch.arange(len(x))[:, None] / torch.arange(1, 5)).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[:, 4:], x[:, :4]], -1) * angles.sin()


class Block(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.up, self.mlp, self.down = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.norm, self.step = nn.RMSNorm(8), step
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def forward(self, x):
        return self.down(self.step(self, self.up(x)))


def compared(reference, candidate):
    torch.manual_seed(0)
    port = copy.deepcopy(model := Block(reference))
    port.step = candidate
    return compare(model, port, torch.randn(12, 8))


SWAPS = {
    ("norm", "rotate"): (lambda m, h: m.norm(rotate(h)), lambda m, h: rotate(m.norm(h))),
    ("tanh", "mul(3)"): (lambda m, h: (h * 3).tanh(), lambda m, h: h.tanh() * 3),
    ("norm", "[mlp, add]"): (
        lambda m, h: m.norm(h + m.mlp(h)),
        lambda m, h: (g := m.norm(h)) + m.mlp(g),
    ),
}


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("names", SWAPS, ids=" and ".join)
def test_steps_in_another_order(names, flipped):
    way = -1 if flipped else 1
    report = compared(*SWAPS[names][::way])
    early, late = names[::way]
    assert f"the reference runs {early} after {late}, and the candidate before it" in report.cause
    assert report.culprit.module == ("norm" if "norm" in names else None), report
    explanation = report.to_dict()["explanation"]
    assert explanation["next_fault"] is None
    assert explanation["proof"].endswith("the results agree")


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda m, h: (h * 3).tanh(), lambda m, h: h.tanh() * 2),
        (lambda m, h: h.sin() - h.cos(), lambda m, h: h.cos() - h.sin()),
        (lambda m, h: h.neg().sin().exp(), lambda m, h: h.sin().neg().cos()),
    ],
    ids=["another factor", "branches", "a harmless swap"],
)
def test_other_faults_are_no_reordering(reference, candidate):
    report = compared(reference, candidate)
    assert report.verdict == "different"
    assert "before it" not in report.cause, report


def guarded_softmax(m, h):
    powers = (h - h.amax(-1, keepdim=True)).exp()
    total = powers.sum(-1, keepdim=True)
    guarded = total + 0.01
    return powers / guarded


def unbiased_norm(m, h):
    centred = h - h.mean(-1, keepdim=True)
    spread = centred.std(-1, keepdim=True)
    return centred / spread


@pytest.mark.parametrize(
    ("fused", "spelled_out", "op"),
    [
        (lambda m, h: h.softmax(-1), guarded_softmax, "aten.add"),
        (lambda m, h: F.layer_norm(h, (8,), eps=0.0), unbiased_norm, "aten.std"),
    ],
)
def test_the_right_steps_of_a_spelled_out_op_are_passed_over(fused, spelled_out, op):
    report = compared(fused, spelled_out)
    assert report.culprit.op == op, report
    assert "the candidate agrees with the reference's" in report.cause


def test_an_input_with_a_gradient_gives_the_same_place():
    x = torch.randn(4, 8, requires_grad=True)
    report = compare(F.silu, lambda x: x + x.sigmoid(), x)
    assert report.culprit.op == "aten.add", report


def test_a_step_that_a_fused_candidate_lacks():
    def capped(q, k, v):
        scores = q @ k.mT / 4
        scores = (scores / 30).tanh() * 30
        return scores.softmax(-1) @ v

    report = compare(capped, F.scaled_dot_product_attention, tuple(torch.randn(3, 1, 2, 6, 16)))
    assert "sdpa until it runs div(30), tanh, mul(30)" in report.cause, report
