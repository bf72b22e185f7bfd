"""The numbers that a report draws, against what the tensors themselves give."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall
from closecall.judge.pictures import curve
from closecall.shadow import backlog
from closecall.shadow.backlog import fill
from closecall.training.log import Log
from closecall.types.pictures import DriftPoint
from tests.report import kinds
from tests.report.kinds import Apply, perceptrons, spelled_tanh

FLOAT64_NOISE = 1e-12


def drawn(report):
    found = report._finding.pictures
    assert not found.failures
    return found


def split(report):
    """The exact differences before the marker, the marked point, and those from it on."""
    found = drawn(report).curve
    before, after = (
        [point.exact_difference for point in points if point.exact_difference is not None]
        for points in (found.points[: found.marked], found.points[found.marked :])
    )
    assert found.marked is not None
    assert max(before) < FLOAT64_NOISE
    return before, found.points[found.marked], after


def relative(first, second):
    return float((first.double() - second.double()).norm() / first.double().norm())


@torch.no_grad()
def test_points_are_what_the_layers_give():
    model, port, x = perceptrons()
    port[1], x = nn.Hardtanh(), x[:3]
    points = drawn(closecall.compare(model, port, x, backward=False)).curve.points
    assert [point.module for point in points] == [None, *"01234", None]
    for depth, point in enumerate(points[1:-1], 1):
        real = [side[:depth](x) for side in (model, port)]
        exact = [side[:depth].double()(x.double()) for side in (model, port)]
        model.float(), port.float()
        assert point.difference == pytest.approx(relative(*real), rel=1e-6)
        assert point.exact_difference == pytest.approx(relative(*exact), rel=1e-6)
        errors = [relative(*pair) for pair in zip(exact, real, strict=True)]
        assert [point.reference_error, point.candidate_error] == pytest.approx(errors, rel=1e-3)


def test_a_fault_below_the_noise_shows_in_the_exact_difference():
    before, marked, after = split(kinds.different())
    assert (marked.module, marked.name) == ("blocks.1.act", "aten.gelu")
    assert len(before) > 5
    assert 1e-5 < marked.exact_difference < marked.noise
    assert sum(gap > 1e-7 for gap in after) > 0.9 * len(after)


def test_other_spellings_open_no_gap():
    """Of x, x + 0.04 * x**3 and x / 2, each is near some value of the other side."""

    def spelled(x):
        return x / 2 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)))

    model, port, x = perceptrons()
    model[1], port[1] = nn.GELU("tanh"), Apply(spelled)
    for report in (
        closecall.compare(model.bfloat16(), port.bfloat16(), x.bfloat16()),
        kinds.rounding(),
    ):
        points = drawn(report).curve.points
        assert report.verdict == "rounding"
        assert max(point.exact_difference or 0 for point in points) < FLOAT64_NOISE
        assert sum(bool(point.difference) for point in points) > 5


def test_a_backward_fault_is_marked_in_the_backward_pass():
    _, marked, after = split(kinds.backward())
    assert (marked.phase, marked.module) == ("backward", "3")
    assert min(after) > 0.01


def test_of_two_ops_on_one_line_the_marked_one_leads_to_the_fault():
    class Scaled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.weight, self.inner = nn.Parameter(torch.linspace(1, 2, 16)), inner

        def forward(self, x):
            return self.inner(x) * self.weight

    model, port, x = perceptrons()
    model[3], port[3] = Scaled(torch.tanh), Scaled(kinds.ForgetfulTanh.apply)
    assert split(closecall.compare(model, port, x))[1].module == "3"


def test_a_loop_is_marked_at_the_turn_that_goes_wrong():
    def turns(wrong):
        def run(x):
            for turn in range(600):
                x = F.leaky_relu(x, 0.5 if turn == wrong else 1.0)
            return x

        return run

    report = closecall.compare(turns(None), turns(450), torch.randn(8))
    found = drawn(report).curve
    assert min(split(report)[2]) > 0.01
    assert len(found.points) < found.length / 2
    assert found.marked / len(found.points) == pytest.approx(0.75, abs=0.02)


def test_a_damaged_weight_and_a_missing_step_are_marked_where_they_show():
    _, marked, _ = split(kinds.damaged())
    assert marked.module == "2"
    # The sample misses the one column that differs; the sums do not.
    assert marked.exact_difference > 0.01
    assert marked.difference > 0.01
    model, port, x = perceptrons()
    port[1] = nn.Identity()
    assert split(closecall.compare(model, port, x))[1].module == "2"


def test_a_fault_in_a_buffer_is_followed_to_that_buffer():
    norms = (nn.BatchNorm1d(8, momentum=momentum) for momentum in (0.1, 0.2))
    found = drawn(closecall.compare(*norms, torch.randn(12, 8))).curve
    result = next(point for point in found.points if point.is_result)
    assert result.name.startswith("running_")
    assert found.points[found.marked].phase == "forward"
    assert found.points[found.marked].exact_difference > 0.01


def test_a_gradient_that_is_cut_off_is_drawn_too():
    model, port, x = perceptrons()
    port[3] = Apply(lambda x: x.tanh().detach())
    found = drawn(closecall.compare(model, port, x)).curve
    assert found.points[found.marked].exact_difference == pytest.approx(1)


def test_terms_that_are_added_in_another_order_are_not_taken_for_a_fault():
    def summed(x, order, scale):
        terms = [(x * scale * (turn + 1)).sin() for turn in order]
        return sum(terms[1:], terms[0])

    report = closecall.compare(
        lambda x: summed(x, [0, 1, 2, 3], 1.0),
        lambda x: summed(x, [3, 2, 1, 0], 1.0001),
        torch.randn(50),
    )
    assert 1e-5 < max(split(report)[2]) < 1e-3


def test_another_memory_layout_is_no_difference():
    x = 1 + torch.randn(9, 20) / 100
    report = closecall.compare(
        lambda x: x.exp().tanh(), lambda x: spelled_tanh(x.T.contiguous().T.exp()), x
    )
    assert report.verdict == "rounding"
    assert max(p.exact_difference or 0 for p in drawn(report).curve.points) < FLOAT64_NOISE


def test_a_batch_in_slices_is_followed_by_its_sums():
    model, port, x = perceptrons()
    port[2].register_forward_hook(lambda module, args, output: output * 1.5)
    sliced = nn.Sequential(*port)
    sliced.forward = lambda x: torch.cat([nn.Sequential.forward(sliced, h) for h in x.chunk(2)])
    points = drawn(closecall.compare(model, sliced, x, backward=False)).curve.points
    bounds = {point.module: point.exact_difference for point in points if point.exact_at_least}
    with torch.no_grad():
        assert bounds["1"] < FLOAT64_NOISE
        assert 0.01 < bounds["3"] <= relative(model[:4](x), port[:4](x))


def test_without_samples_the_sums_give_bounds(monkeypatch):
    model, port, x = perceptrons()
    port[1], x = nn.Hardtanh(), x[:3]
    sampled = drawn(closecall.compare(model, port, x)).curve.points
    monkeypatch.setattr(backlog, "fill", lambda node, found: fill(node, found._replace(sample=b"")))
    report = closecall.compare(model, port, x)
    assert split(report)[1].exact_at_least
    for bound, measured in zip(drawn(report).curve.points, sampled, strict=True):
        assert (bound.exact_difference or 0) <= (measured.exact_difference or 0) * 1.001


def test_lost_digits_and_overflow_show_in_the_error():
    found = drawn(kinds.imprecise()).curve
    before, marked = found.points[found.marked - 1 : found.marked + 1]
    assert marked.candidate_error > 100 * before.candidate_error
    overflowed = drawn(kinds.overflow()).curve
    assert overflowed.points[overflowed.marked].candidate_error == math.inf
    assert overflowed.points[-2].difference == math.inf


def test_unshadowed_values_claim_no_exact_difference_and_no_noise_of_their_own():
    found = drawn(kinds.opaque()).curve
    for point in found.points[found.marked :]:
        assert point.exact_difference is None
        assert point.noise < 1e-6 < point.difference


def test_a_picture_that_fails_costs_no_verdict(monkeypatch, tmp_path):
    model, port, x = perceptrons()
    port[1] = nn.Hardtanh()
    sound = closecall.compare(model, port, x)
    monkeypatch.setattr(curve, "Chains", lambda *_: 1 / 0)
    report = closecall.compare(model, port, x)
    assert report.to_dict() == sound.to_dict()
    assert report._finding.pictures.error_map == drawn(sound).error_map
    report.save(tmp_path / "report.html")
    assert "could not be measured (ZeroDivisionError" in (tmp_path / "report.html").read_text()


def test_pictures_stay_out_of_json_and_hold_no_tensors():
    report = kinds.different()
    assert not {"pictures", "environments"} & set(report.to_dict())
    assert b"torch._utils" not in pickle.dumps(report)
    assert b"numpy._core" not in pickle.dumps(report)


def test_the_drift_that_is_drawn_is_the_one_in_the_table():
    model, port, x = perceptrons()
    port[1] = Apply(spelled_tanh)
    report = kinds.train(model, port, x, 4)
    course = drawn(report).drift
    assert [point.steps for point in course] == [1, 2, 3, 4]
    assert list(course[-1]) == report.to_dict()["tables"][0]["rows"][-1]


def test_a_long_training_keeps_evenly_spaced_steps():
    log = Log()
    for steps in range(1, 3001):
        log.follow(DriftPoint(steps, 0.0, 0.0, 0.0, 0.0))
    assert [point.steps for point in log.course] == [*range(1, 3000, 16), 3000]
