import importlib
from pathlib import Path

import pytest
import torch

from closecall.comparison.cases import load_case_file, run_case

EXAMPLES = Path(__file__).parents[2] / "examples"

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def answer(name, **point):
    return run_case(load_case_file(EXAMPLES / name).case(**point))


@pytest.fixture
def _two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.usefixtures("_two_threads")
def test_the_unrepeatable_gradient_is_a_race_that_either_switch_cures():
    case = load_case_file(EXAMPLES / "unrepeatable_gradient.py").case()
    model, seen = case["side"], set()
    for _ in range(8):
        (gradient,) = torch.autograd.grad(model(*case["args"]).sum(), model.conv.weight)
        seen.add(gradient.numpy().tobytes())
    if len(seen) < 6:
        pytest.skip("this machine runs the two threads in turn, so they hardly race")
    report = run_case(case)
    culprit = report.culprit
    assert report.verdict == "rounding"
    assert (culprit.phase, culprit.module) == ("backward", "conv")
    assert "index_put" in culprit.op
    assert [t.name for t in report.tensors if t.verdict != "identical"] == ["conv.weight"]
    remedies = report.to_dict()["tables"][-1]["rows"]
    assert [result.split()[0] for _, result in remedies] == ["repeats", "repeats"]
    assert torch.get_num_threads() == 2


@pytest.mark.slow
@pytest.mark.usefixtures("_two_threads")
@pytest.mark.parametrize("point", [{"size": 8}, {"size": 64, "kernel": 3}])
def test_small_inputs_and_larger_kernels_repeat(point):
    assert answer("unrepeatable_gradient.py", **point).verdict == "identical"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_spellings_differ_by_the_order_of_one_sum(dtype):
    report = answer("broadcast_spellings.py", dtype=dtype)
    assert report.verdict == "rounding"
    assert report.groups == [["broadcast", "expand", "repeat"], ["cat"]]
    assert (report.culprit.phase, report.culprit.op) == ("backward", "aten.add")
    ops = {(row[0], row[1]): row[2:] for row in report.to_dict()["tables"][1]["rows"]}
    assert "add x99" in ops["cat", "CatBackward0"][0]
    assert ops["expand", "ExpandBackward0"][0] == "sum"
    assert "repeat_backward" in ops["repeat", "RepeatBackward0"][1]
    assert ("nearest to exact" in str(report)) == (dtype == "float32")


def test_float32_data_leaves_float64_nothing_to_round():
    report = answer("broadcast_spellings.py", dtype="float64", drawn_as="float32")
    assert report.verdict == "identical"


def test_few_terms_leave_no_choice_of_order():
    assert answer("broadcast_spellings.py", size=2).verdict == "identical"


def test_the_faulty_loader_spoils_the_seven_views_at_an_offset():
    report = answer("rnn_save_and_load.py")
    assert (report.verdict, report.culprit.stage) == ("different", "load")
    damaged = {t.name: t.detail for t in report.tensors if t.verdict == "different"}
    assert "foreign data" in damaged.pop("gru.weight_hh_l0")
    assert list(damaged.values()) == ["zeroed"] * 6
    assert "All 7 are views at a non-zero offset of one storage" in report.cause


def test_the_real_loader_is_clean():
    assert answer("rnn_save_and_load.py", faulty=False).verdict == "identical"


@pytest.fixture
def scenarios(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("scenarios")


def test_the_one_command_prints_short_answers(scenarios, capsys):
    assert scenarios.main(["d"]) == 0
    printed = capsys.readouterr().out
    assert "Which stage does it?\nDIFFERENT  Stage 'load' breaks the model." in printed
    assert "Is loading to the CPU first clean?\nIDENTICAL" in printed
    assert "Checked" not in printed


@pytest.mark.parametrize("arguments", [["F"], ["--device", "abacus"]])
def test_the_one_command_refuses_bad_arguments(scenarios, arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        scenarios.main(arguments)
    assert arguments[-1] in capsys.readouterr().err.splitlines()[-1]
