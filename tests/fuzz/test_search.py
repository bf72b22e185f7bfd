"""What `fuzz` finds, how it says it, and what it does not hold against a candidate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall

slow = pytest.mark.slow


def total(x):
    return x.sum(-1)


def as_if_contiguous(x):
    return x.as_strided(x.shape, (x.size(1), 1)) if 0 not in x.stride() else x


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * as_if_contiguous(gradient)


def one_pass_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def flat(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize(
    ("reference", "candidate", "condition"),
    [
        (
            total,
            lambda x: total(x[:, : x.size(1) // 32 * 32]),
            "the last size of args[0] is not a multiple of 32",
        ),
        (total, lambda x: total(as_if_contiguous(x)), "args[0] is a transposed view"),
        (lambda x: x.amax(-1), lambda x: x.amax(-1).relu(), "args[0] is negative throughout"),
        pytest.param(
            total, lambda x: total(x[:, :256]), "the last size of args[0] is above 256", marks=slow
        ),
        pytest.param(
            total, lambda x: total(x).squeeze(), "the first size of args[0] is 1", marks=slow
        ),
        pytest.param(
            lambda x: x.var(-1, correction=0),
            one_pass_variance,
            "args[0] has a large offset",
            marks=slow,
        ),
        pytest.param(
            lambda x: x.argmax(-1),
            lambda x: x.size(1) - 1 - x.flip(1).argmax(-1),
            "args[0] has ties",
            marks=slow,
        ),
        pytest.param(
            torch.round,
            lambda x: (x + 0.5).floor(),
            "args[0] lies halfway between whole numbers",
            marks=slow,
        ),
        pytest.param(
            torch.sign, lambda x: (x >= 0) * 2.0 - 1, "args[0] has exact zeros", marks=slow
        ),
    ],
)
def test_a_fault_that_the_example_hides(fuzz, reference, candidate, condition):
    x = torch.randn(32, 64)
    assert closecall.compare(reference, candidate, x).passed
    report = fuzz(reference, candidate, x)
    assert (report.passed, report.condition) == (False, condition), report
    assert f"It fails when {condition}." in flat(report)
    assert report.to_dict()["condition"] == condition
    with report.case() as case:
        assert closecall.compare(**case).verdict == report.verdict


@slow
def test_cancellation_in_float32_on_half_precision_inputs(fuzz):
    x = torch.randn(8, 128).half()
    report = fuzz(
        lambda x: x.var(-1, correction=0), lambda x: one_pass_variance(x.float()).half(), x
    )
    assert report.condition == "args[0] has a large offset", report


def test_the_layout_of_an_incoming_gradient(fuzz):
    report = fuzz(lambda x: 2 * x, Doubled.apply, torch.randn(4, 8, requires_grad=True))
    assert report.condition == "the incoming gradient is a transposed view", report
    assert report.culprit.phase == "backward"


def test_sizes_that_are_equal_by_chance_part_and_tied_ones_do_not(fuzz):
    def square_only(a, b):
        return a[:, : len(a)] @ b[: len(a)]

    report = fuzz(torch.mm, square_only, (torch.randn(16, 16), torch.randn(16, 16)))
    assert report.condition in (
        "the last size of args[0] is above 16",
        "the first size of args[0] is below 16",
    ), report


@slow
def test_ignored_labels(fuzz):
    def over_all_rows(x, labels):
        return F.cross_entropy(x, labels, reduction="sum") / len(x)

    report = fuzz(F.cross_entropy, over_all_rows, (torch.randn(8, 20), torch.randint(20, (8,))))
    assert report.condition == "args[1] has ignored labels", report


@slow
def test_a_negative_index_is_not_taken_for_an_ignored_label(fuzz):
    def forwards_only(table, rows):
        return table[rows.clamp(min=0)]

    given = torch.randn(200, 3), torch.randint(200, (6,))
    assert (report := fuzz(lambda table, rows: table[rows], forwards_only, given)).passed, report


def test_weights_at_ones_move_on_both_sides_and_are_put_back(fuzz):
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.shift = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return (F.layer_norm(x, (8,)) + self.shift) * self.gain

    model, port = nn.LayerNorm(8), Port()
    report = fuzz(model, port, torch.randn(4, 8))
    assert report.condition == "the weights that sit at ones or zeros have other values", report
    with report.case() as case:
        assert torch.equal(model.weight, port.gain)
        assert closecall.compare(**case).verdict == "different"
    assert (model.weight == 1).all()
    assert (port.shift == 0).all()


@slow
def test_a_pass_says_what_was_tried_and_what_was_refused(fuzz):
    def picky(x, shape):
        assert x.is_contiguous(), "contiguous inputs only"
        centred = x - x.mean(-1, keepdim=True)
        return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5)

    report = fuzz(F.layer_norm, picky, (torch.randn(6, 32, requires_grad=True), (32,)))
    assert (report.verdict, report.condition) == ("rounding", None), report
    assert "contiguous inputs only" in " ".join(report.to_dict()["skipped"])
    (table,) = report.to_dict()["tables"]
    passed = {row[0]: row[1] for row in table["rows"]}
    assert passed["sizes"] >= 18
    assert min(passed[aspect] for aspect in ("values", "layouts", "gradient layouts")) > 0
    with pytest.raises(closecall.Error, match="No variation failed"), report.case():
        pass


@slow
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (F.softplus, lambda x: x.relu() + torch.log(1 + torch.exp(-x.abs()))),
        (torch.tanh, lambda x: 2 * torch.sigmoid(2 * x) - 1),
        (lambda x: (x + 6).log(), lambda x: (x + 6).abs().log()),
    ],
    ids=["switches above 20", "loses the digits of tiny values", "beyond the domain"],
)
def test_sound_code_is_not_failed_on_extreme_values(fuzz, reference, candidate):
    assert (report := fuzz(reference, candidate, torch.randn(4, 32))).passed, report


def test_an_example_that_fails_is_the_answer(fuzz):
    report = fuzz(torch.sin, torch.cos, torch.randn(4))
    assert (report.verdict, report.condition, report.variation) == ("different", None, ())


def test_nothing_tried_is_no_pass(fuzz):
    assert fuzz(lambda: torch.ones(3), lambda: torch.ones(3)).verdict == "inconclusive"
    report = closecall.fuzz(torch.sin, torch.sin, torch.randn(4), budget=1e-9, isolate=False)
    assert report.verdict == "inconclusive"
    assert "raise budget=" in flat(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget is 0"),
        ({"budget": "long"}, "budget is 'long'"),
        ({"executor": 4}, "executor is a int"),
        ({"tolerance": 1}, "tolerance"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.fuzz(torch.sin, torch.sin, torch.randn(4), **options)
