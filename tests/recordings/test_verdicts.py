"""Verdicts and places from two files."""

import numpy as np
import pytest
import torch
from torch import nn

import closecall
from tests.recordings.programs import mlp, move_last_places, one_pass, train


class SpelledOut(nn.LayerNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return centred * scale * self.weight + self.bias


class TooSteep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.01


def variant(path, options):
    model, x = mlp(options.get("eps", 1e-5)), torch.randn(24, 16)
    if options.get("spelled_out"):
        model[1] = SpelledOut(32, model[1].eps)
    if options.get("tanh"):
        model[2].approximate = "tanh"
    if options.get("steep"):
        model[1].register_forward_hook(lambda _, __, output: TooSteep.apply(output))
    if options.get("moved"):
        move_last_places(x, model[0].weight, model[3].weight)
    dtype = options.get("dtype", torch.float32)
    one_pass(path, model.to(dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_another_spelling_is_rounding(both, dtype):
    report = both(variant, {"dtype": dtype}, {"dtype": dtype, "spelled_out": True})
    assert report.verdict == "rounding", report
    assert report.to_dict()["detection_limit"] < 1e-9
    assert "observed run" in " ".join(str(report).split())


@pytest.mark.parametrize("common", [{}, {"dtype": torch.bfloat16}, {"moved": True}])
@pytest.mark.parametrize(
    ("fault", "phase", "place"),
    [
        ({"eps": 1e-6}, "forward", "1"),
        ({"eps": 1e-4, "spelled_out": True}, "forward", "1"),
        ({"tanh": True}, "forward", "2"),
        ({"steep": True}, "backward", "TooSteep.backward"),
    ],
)
def test_a_fault_is_placed(both, common, fault, phase, place):
    report = both(variant, common | {"moved": False}, common | fault)
    assert (report.verdict, report.culprit.phase) == ("different", phase), report
    assert place in (report.culprit.module, report.culprit.function), report


@pytest.mark.parametrize("other", [{}, {"spelled_out": True}, {"dtype": torch.bfloat16}])
def test_last_places_of_the_weights_are_no_fault(both, other):
    report = both(variant, {}, {"moved": True} | other)
    assert report.verdict == "rounding", report
    assert "the runs start up to" in report.notes[0]


@pytest.mark.parametrize("spelled_out", [False, True])
def test_last_places_do_not_hide_a_formula_that_is_changed_by_less(both, spelled_out):
    report = both(variant, {}, {"moved": True, "eps": 1.01e-5, "spelled_out": spelled_out})
    assert report.verdict == ("inconclusive" if spelled_out else "different"), report


@pytest.mark.parametrize(
    "step",
    [
        lambda rows, wrong: rows.unbind()[wrong],
        lambda rows, wrong: rows[0].to((torch.float8_e4m3fn, torch.float8_e5m2)[wrong]).bfloat16(),
    ],
)
def test_a_cast_of_the_inputs_does_not_hide_another_row_or_format(both, step):
    def program(path, wrong):
        rows = torch.randn(64) * (1 + 0.01 * torch.randn(2, 64))
        rows = rows.bfloat16() if wrong else rows
        with closecall.record(path) as run:
            run.keep(y=step(rows, wrong) / 3)

    assert not both(program, 0, 1).passed


def test_a_small_half_precision_weight_has_no_room_for_last_places(both):
    def program(path, scale):
        x, gain = torch.randn(64).bfloat16(), torch.tensor(scale).bfloat16()
        with closecall.record(path) as run:
            run.keep(y=x * gain)

    report = both(program, 0.5, 0.504)
    assert (report.verdict, report.culprit.tensor) == ("different", "gain")


def test_the_report_has_its_pictures(both, tmp_path):
    report = both(variant, {}, {"tanh": True})
    report.save(tmp_path / "report.html")
    assert report._finding.pictures.failures == ()
    assert report._finding.pictures.curve.marked is not None


def test_a_loss_with_equal_bits_does_not_hide_other_maths(both):
    def program(path, eps):
        model, x = mlp(eps), torch.randn(8, 16)
        with closecall.record(path) as run, torch.no_grad():
            run.keep(loss=model(x).square().mean())

    report = both(program, 1e-5, 1.0001e-5)
    assert report.tensors[0].difference == 0
    assert (report.verdict, report.culprit.module) == ("different", "1")


def test_other_inputs_are_said_first(both):
    def program(path, seed):
        model = mlp(eps=1e-5 * (seed + 1))
        model[0].bias.data += seed
        one_pass(path, model, torch.randn(24, 16) + seed)

    report = both(program, 0, 1)
    assert str(report).startswith("DIFFERENT  The two runs had different inputs")
    assert (report.culprit.phase, report.culprit.tensor) == ("state", "x")


def test_one_changed_element_of_a_weight_is_named(both):
    def program(path, change):
        model = mlp()
        model[0].weight.data[7, 3] += change
        one_pass(path, model)

    report = both(program, 0, 1e-3)
    assert report.verdict == "different"
    assert (report.culprit.phase, report.culprit.tensor) == ("state", "0.weight")


def test_renamed_weights_pair_by_value(both):
    def program(path, wrapped):
        model = mlp()
        one_pass(path, nn.Sequential(model[:2], model[2:]) if wrapped else model)

    report = both(program, False, True)
    assert report.verdict == "identical"
    assert sum(tensor.kind == "gradient" for tensor in report.tensors) == 6


def test_other_dropout_masks_decide_nothing(both):
    def program(path, seed):
        model, x = nn.Sequential(mlp(), nn.Dropout()), torch.randn(24, 16)
        torch.manual_seed(seed)
        one_pass(path, model, x)

    report = both(program, 0, 1)
    assert report.verdict == "inconclusive"
    assert "different random numbers" in str(report)


def test_a_hidden_downcast_is_imprecise(both):
    def program(path, dtype):
        x = torch.randn(40, 40)
        with closecall.record(path) as run:
            run.keep(y=(x.to(dtype) @ x.to(dtype)).float())

    assert both(program, torch.float32, torch.bfloat16).verdict == "imprecise"


def test_a_sum_that_cancels_is_not_imprecise_by_luck(both):
    def program(path, setting):
        seed, by_rows = setting
        x = torch.randn(30, 30, generator=torch.Generator().manual_seed(seed))
        with closecall.record(path) as run:
            run.keep(y=x.sin().sum(0).sum() if by_rows else x.sin().sum())

    assert all(both(program, (seed, False), (seed, True)).passed for seed in range(40))


def routed(path, setting):
    divides, eps = setting
    model = nn.Sequential(nn.LayerNorm(16, eps=eps), nn.Linear(16, 64)).bfloat16()
    x, table = torch.randn(256, 16).bfloat16(), torch.randn(64, 8).bfloat16()
    with closecall.record(path) as run:
        scores = model(x)
        scores = (scores + 3) / 7 if divides else scores * (1 / 7) + 3 / 7
        run.keep(y=table[scores.argmax(1)] * scores.amax(1, keepdim=True))


def test_a_gap_beyond_a_flip_is_inconclusive(both):
    report = both(routed, (True, 1e-5), (False, 1e-5))
    assert (report.verdict, report.culprit.op) == ("inconclusive", "aten.argmax"), report
    assert "keep the tensor that the decision is taken on" in str(report)


def test_flips_do_not_excuse_a_fault_before_them(both):
    report = both(routed, (True, 1e-5), (False, 1e-2))
    assert (report.verdict, report.culprit.module) == ("different", "0"), report


def test_flips_that_both_sides_take_leave_no_doubt(both):
    def program(path, steep):
        model = mlp(activation=nn.ReLU).bfloat16()
        if steep:
            model[0].register_forward_hook(lambda _, __, output: TooSteep.apply(output))
        one_pass(path, model, torch.randn(512, 16).bfloat16())

    report = both(program, False, True)
    assert (report.verdict, report.culprit.function) == ("different", "TooSteep.backward")


@pytest.mark.parametrize(
    ("dtype", "factor", "verdict"),
    [
        (torch.float32, 1, "rounding"),
        (torch.float32, 1.001, "different"),
        (torch.bfloat16, 1.004, "inconclusive"),
    ],
)
def test_code_without_a_shadow(both, dtype, factor, verdict):
    def program(path, factor):
        x = torch.randn(500).to(dtype)
        with closecall.record(path) as run:
            y = torch.from_numpy(np.exp(x.float().numpy()) * factor) if factor else x.exp()
            run.keep(y=y.to(dtype) / 3)

    assert both(program, None, factor).verdict == verdict


def test_weights_folded_beforehand_are_not_vouched_for(both):
    def program(path, folded):
        first, second, x = torch.randn(16, 16), torch.randn(16, 16), torch.randn(8, 16)
        product = first @ second
        with closecall.record(path) as run:
            run.keep(y=x @ product if folded else x @ first @ second)

    report = both(program, False, True)
    assert report.verdict == "inconclusive"
    assert "inside the recording" in str(report)


@pytest.mark.parametrize("mask", [0.0, -1e9, -torch.inf])
def test_one_wrong_element_shows_in_a_sketch(both, tmp_path, mask):
    def program(path, change):
        x = torch.randn(600, 600)
        with closecall.record(path) as run:
            y = x.exp().masked_fill(x > 1, mask)
            y[x.argmin() // 600, x.argmin() % 600] += change
            run.keep(y=y)

    report = both(program, 0.0, 1e-6)
    assert (report.verdict, report.tensors[0].shape) == ("different", (600, 600))
    assert (tmp_path / "candidate.closecall").stat().st_size < 100_000


def test_other_shapes_and_integers_show_in_a_sketch(both):
    def program(path, setting):
        x = torch.rand(600, 600)
        with closecall.record(path) as run:
            run.keep(y=(x[: setting[0]] * 4).long().roll(setting[1], 0))

    assert "[600, 600] in the reference and [599, 600]" in str(both(program, (600, 0), (599, 0)))
    assert both(program, (600, 0), (600, 1)).verdict == "different"


def test_results_that_only_one_side_has_never_pass(both):
    def program(path, names):
        x = torch.randn(32)
        with closecall.record(path) as run:
            run.keep(**{name: x * factor for name, factor in names.items()})

    assert both(program, {"a": 2}, {"b": 2}).verdict == "inconclusive"
    assert "only the candidate has b" in both(program, {"a": 2}, {"a": 2, "b": 2}).cause
    assert both(program, {"a": 2}, {"a": 3, "b": 2}).verdict == "different"


def trained(path, options):
    options = dict(options)
    model = mlp().to(options.pop("dtype", torch.float32))
    if options.pop("moved", False):
        move_last_places(model[0].weight, model[3].weight)
    limit = options.pop("clip", 0.01)
    optimizer = options.pop("kind", torch.optim.AdamW)(model.parameters(), **options)
    train(
        path, model, optimizer, between=lambda: nn.utils.clip_grad_norm_(model.parameters(), limit)
    )


@pytest.mark.parametrize("other", [{}, {"dtype": torch.bfloat16}, {"moved": True}])
def test_another_kernel_for_the_update_is_rounding(both, other):
    report = both(trained, other | {"moved": False}, other | {"fused": True})
    # On some processors the two kernels round alike.
    assert report.verdict in ("rounding", "identical"), report


SGD = {"kind": torch.optim.SGD, "lr": 0.1}


@pytest.mark.parametrize("other", [{"dtype": torch.bfloat16}, {"moved": True}])
@pytest.mark.parametrize(
    ("right", "wrong", "step", "word"),
    [
        ({"weight_decay": 5.0}, {"weight_decay": 0.0}, 0, "weight_decay"),
        ({}, {"lr": 1.01e-3}, 0, "lr"),
        (SGD | {"momentum": 0.9}, {"momentum": 0.91}, 1, "momentum"),
        (SGD, {"clip": 0.011}, 0, ""),
    ],
)
def test_a_wrong_update_is_placed(both, other, right, wrong, step, word):
    report = both(trained, other | right | {"moved": False}, other | right | wrong)
    assert report.verdict == "different", report
    assert (report.culprit.phase, report.culprit.step) == ("update", step), report
    assert (report.cause or "").startswith(word)


def test_steps_that_do_not_line_up_are_no_fault(both):
    class ByHand:
        def __init__(self, model):
            self.model, self.zero_grad = model, model.zero_grad

        def step(self):
            for weight in self.model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)

    def program(path, by_hand):
        model = mlp()
        train(path, model, ByHand(model) if by_hand else torch.optim.SGD(model.parameters(), 0.1))

    report = both(program, False, True)
    assert report.verdict == "inconclusive"
    assert "2 optimizer steps in the reference and 0" in report.cause


def test_the_environments_are_listed_where_they_differ(both, monkeypatch):
    def program(path, value):
        monkeypatch.setenv("MKL_CBWR", value)
        one_pass(path, mlp())

    (table,) = both(program, "AUTO", "COMPATIBLE").to_dict()["tables"]
    assert [list(row) for row in table["rows"]] == [["MKL_CBWR", "AUTO", "COMPATIBLE"]]
