"""A study of one side, of many sides or of stages passes only what it compared."""

import copy
import io

import pytest
import torch
from torch import nn

from closecall import Error, audit, compare_many, compare_runs, compare_stages, round_trip
from tests.core.models import mlp

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

STUDIES = {
    "audit": audit,
    "runs": lambda side, x, **options: compare_runs(side, x, runs=2, **options),
    "many": lambda side, x, **options: compare_many(dict.fromkeys("abc", side), x, **options),
    "stages": lambda side, x, **options: compare_stages(side, {"copy": copy.copy}, x, **options),
}
each_study = pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)


def batch():
    return torch.randn(8, 16)


def first_line(report):
    return report.to_dict()["summary"]


@each_study
@pytest.mark.parametrize(
    ("side", "x"),
    [
        (torch.log, -torch.ones(8)),
        (torch.sin, torch.ones(0, 4)),
    ],
    ids=["all NaN", "empty"],
)
def test_results_that_show_nothing(study, side, x):
    report = study(side, x)
    assert report.verdict == "inconclusive"
    assert report.to_dict()["unchecked"]


@pytest.mark.slow
@each_study
def test_a_compiler_that_fell_back(study):
    def broken(graph, inputs):
        raise RuntimeError("no compiler")

    side = torch.compile(lambda x: x.sin(), backend=broken)
    with torch._dynamo.config.patch(suppress_errors=True):
        assert study(side, torch.randn(8)).verdict == "inconclusive"


@each_study
def test_autograd_that_is_off_narrows_the_first_line(study):
    model = mlp()
    with torch.no_grad():
        report = study(model, batch())
    assert report.passed
    assert "Forward only" in first_line(report)


@each_study
def test_a_gradient_that_is_asked_for_and_absent(study):
    with pytest.raises(Error, match="no result requires a gradient"):
        study(torch.sin, torch.ones(3), backward=True)


def test_an_overflow_that_leaves_nothing_finite_is_still_found():
    assert audit(lambda x: x.exp().log(), torch.full([8], 20.0).half()).verdict == "imprecise"


def test_the_scope_of_a_side_that_is_not_the_worst_is_kept():
    model = mlp()
    frozen = copy.deepcopy(model).requires_grad_(False)
    sides = {"model": model, "scaled": lambda x: model(x) / 3 * 3, "frozen": frozen}
    report = compare_many(sides, batch())
    assert report.verdict == "rounding"
    assert "frozen: Forward only" in first_line(report)


def test_gradients_that_the_reference_lacks_are_compared_among_the_others():
    model = mlp()
    port = copy.deepcopy(model)
    sides = {"frozen": copy.deepcopy(model).requires_grad_(False), "model": model, "port": port}
    assert compare_many(sides, batch()).passed
    port.up.weight.register_hook(lambda gradient: gradient / 2)
    report = compare_many(sides, batch())
    assert (report.verdict, report.culprit.phase) == ("different", "backward")
    assert compare_many(sides, batch(), backward=False).passed


def test_stages_without_inputs_pass_on_tensors_and_settings():
    report = compare_stages(mlp(), {"save": round_trip("safetensors")})
    assert report.verdict == "identical"
    assert "pass args" in first_line(report)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.norm, "eps", 1e-6),
        lambda model: setattr(model, "act", nn.ReLU()),
        lambda model: model.up.register_forward_hook(lambda *given: given[2] * 2),
        lambda model: model.eval(),
    ],
    ids=["setting", "class", "hook", "mode"],
)
def test_stages_without_inputs_do_not_pass_other_code(change):
    report = compare_stages(mlp(), {"port": lambda model: (change(model), model)[1]})
    assert report.verdict == "inconclusive"
    assert "pass args" in str(report)


def test_stages_that_end_in_weights_say_so():
    report = compare_stages(mlp(), {"save": lambda model: model.state_dict()}, batch())
    assert report.passed
    assert "Tensors only" in first_line(report)


def test_stages_that_end_in_a_program_that_was_not_run():
    def save(model):
        model.norm.eps = 0.1
        torch.jit.save(torch.jit.trace(model, batch()), file := io.BytesIO())
        return file

    assert not compare_stages(mlp(), {"save": save}, batch()).passed
    stages = {"save": lambda m: torch.jit.trace(m, batch()).save_to_buffer()}
    assert compare_stages(mlp(), stages, batch()).verdict == "inconclusive"


def test_a_stage_that_cannot_be_checked_is_named():
    stages = {"wrap": lambda model: [model], "unwrap": lambda held: held[0]}
    report = compare_stages(mlp(), stages, batch())
    assert report.passed
    assert "'wrap'" in report.to_dict()["skipped"][0]


def test_the_scope_of_a_later_stage_is_kept():
    stages = {"cast": lambda m: m.bfloat16(), "freeze": lambda m: m.requires_grad_(False)}
    assert "Forward only" in first_line(compare_stages(mlp(), stages, batch()))
