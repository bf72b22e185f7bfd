"""Sweeps in this process: their results, their switches, their resume file and bad input."""

import copy
import json
import threading

import pytest
import torch
from torch import nn

import closecall
from closecall.sweeps.case_file import sweep_case_file
from tests.sweep import cases

SMALL = {"size": range(80, 86), "bias": [True, False]}


def sweep(case, axes, **options):
    return closecall.sweep(case, axes, isolate=False, **options)


def test_a_small_grid_runs_whole_and_is_drawn():
    result = sweep(cases.threshold, SMALL)
    assert result.conditions == {
        "different": "size >= 83 and not bias",
        "identical": "size <= 82 or bias",
    }
    assert (result.verdict, result.passed, len(result.cells)) == ("different", False, 12)
    assert all(eval(result.conditions[cell.verdict], cell.point) for cell in result.cells)
    assert "bias=False  =  =  =  D  D  D" in str(result)
    assert "Inferred" not in str(result)
    with pytest.raises(TypeError, match="no truth value"):
        bool(result)


@pytest.mark.slow
def test_a_large_grid_says_what_is_inferred():
    result = sweep(cases.threshold, {**SMALL, "size": range(1, 201), "mode": list("abc")})
    assert result.conditions["different"] == "size >= 83 and not bias"
    assert len(result.cells) <= 600
    assert result.to_dict()["inferred"]
    assert f"the other {1200 - len(result.cells)} cells" in str(result)


def test_where_no_rule_fits_the_cells_are_listed():
    wrong = {2, 3, 7, 13, 17, 19, 29, 31, 38, 41, 44, 46}
    result = sweep(lambda n: cases.pair(n in wrong), {"n": range(48)})
    assert result.conditions["different"] == f"n in {sorted(wrong)}"
    assert "no simple rule fits; seen at 12 points" in str(result)


def test_the_seed_gives_a_rate_and_stays_out_of_the_condition():
    def case(seed, n):
        return cases.pair(n > 2 or (n == 2 and seed % 2))

    result = sweep(case, {"seed": range(4), "n": [1, 2, 3]})
    assert result.conditions["different"] == "n >= 2"
    assert result.to_dict()["rates"] == [
        {"point": {"n": 2}, "verdict": "different", "seeds": 2, "of": 4}
    ]
    assert "different for 2 of 4 seeds" in str(
        sweep(lambda seed: case(seed, 2), {"seed": range(4)})
    )


def test_a_cell_that_raises_is_a_result_and_never_a_pass():
    def case(act):
        return {"broken": lambda: 1 / 0, "empty": dict}.get(act, lambda: cases.unruly(act))()

    result = sweep(case, {"act": ["fine", "raise", "broken", "empty"]})
    assert result.conditions == {"raised": "act != 'fine'", "identical": "act == 'fine'"}
    assert (result.verdict, result.passed) == ("inconclusive", False)
    words = "not this shape", "ZeroDivisionError", "does not fit compare"
    assert all(w in c.summary for w, c in zip(words, result.cells[1:], strict=True))


def test_min_effect_lets_a_cell_pass():
    def case(shift):
        sides = {"reference": lambda x: x / 3, "candidate": lambda x: x / 3 * (1 + shift)}
        return sides | {"args": torch.randn(64).bfloat16(), "min_effect": 100}

    result = sweep(case, {"shift": [0.05]})
    assert (result.verdict, result.passed) == ("different", True)


@pytest.mark.parametrize("study", ["runs", "many", "stages", "training"])
def test_every_kind_of_study(study):
    def case(wrong):
        model, x = nn.Linear(3, 2), torch.randn(4, 3)
        other, calls = copy.deepcopy(model), iter(range(1, 1000))
        other.bias.data += wrong
        return {"study": study} | {
            "runs": {"side": lambda x: x * (next(calls) if wrong else 1), "args": x},
            "many": {"sides": {"one": model, "other": other}, "args": x},
            "stages": {"model": model, "stages": {"swap": lambda _: other}, "args": x},
            "training": {
                "reference": model,
                "candidate": other,
                "batches": [x],
                "loss": lambda model, batch: model(batch).sum(),
                "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
            },
        }[study]

    result = sweep(case, {"wrong": [False, True], **closecall.switches(contiguous=[False])})
    assert result.conditions == {"different": "wrong", "identical": "not wrong"}


@pytest.mark.parametrize(
    ("name", "noticed", "condition"),
    [
        ("threads", lambda x: torch.get_num_threads() == 2, "threads == 2"),
        ("onednn", lambda x: not torch.backends.mkldnn.enabled, "not onednn"),
        ("deterministic", lambda x: torch.are_deterministic_algorithms_enabled(), "deterministic"),
        ("channels_last", lambda x: x.stride(1) == 1, "channels_last"),
        ("contiguous", lambda x: not x.is_contiguous(), "not contiguous"),
        ("grad_mode", lambda x: not torch.is_grad_enabled(), "grad_mode != 'grad'"),
        ("grad_mode", lambda x: torch.is_inference_mode_enabled(), "grad_mode == 'inference'"),
        ("cudnn_benchmark", lambda x: torch.backends.cudnn.benchmark, "cudnn_benchmark"),
        ("tf32", lambda x: torch.backends.cudnn.allow_tf32, "tf32"),
    ],
)
def test_a_switch_reaches_the_candidate_alone_and_is_put_back(name, noticed, condition):
    def case():
        layer = nn.BatchNorm2d(3).eval()

        def side(x):
            return layer(x) * (2 if noticed(x) else 1)

        return {"reference": side, "candidate": side, "args": x}

    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    before = noticed(x)
    result = sweep(case, closecall.switches(name))
    assert result.conditions["different"] == condition
    assert all(cell.passed for cell in result.cells if cell.verdict != "different")
    assert noticed(x) == before


def test_a_switch_that_changes_nothing_says_so():
    result = sweep(lambda: cases.pair(False), closecall.switches("channels_last"))
    assert any("channels_last changed nothing" in note for note in result.notes)


def test_a_case_that_cannot_travel_runs_here_with_a_note():
    lock = threading.Lock()
    result = closecall.sweep(lambda n: cases.pair(lock.locked()), {"n": [1]})
    assert result.passed
    assert "ran in this process" in result.notes[0]
    with pytest.raises(closecall.Error, match="cannot be sent"):
        closecall.sweep(lambda: cases.pair(lock.locked()), env={"A": [0, 1]})


def test_values_stay_text_in_every_format(tmp_path):
    values = ["<script>", "```\x1b[2J", torch.float16, float("nan")]
    result = sweep(lambda v: cases.pair(v == "<script>"), {"v": values})
    for suffix in ("json", "md", "html"):
        result.save(tmp_path / f"sweep.{suffix}")
    data = json.loads((tmp_path / "sweep.json").read_text(), parse_constant=pytest.fail)
    assert [cell["point"]["v"] for cell in data["cells"]] == list(map(str, values))
    assert "<script>" not in (tmp_path / "sweep.html").read_text()
    assert "````text" in (tmp_path / "sweep.md").read_text()
    assert "\x1b" not in str(result)


@pytest.mark.parametrize(
    ("axes", "options", "message"),
    [
        (None, {}, "nothing to sweep"),
        ([1, 2], {}, "axes is a list"),
        ({"act": "abc"}, {}, "list of its values"),
        ({"act": 3}, {}, "list of its values"),
        ({"act": []}, {}, "has no values"),
        ({"a b": [1]}, {}, "identifiers"),
        ({"lambda": [1]}, {}, "identifiers"),
        ({"act": [1], "other": [1]}, {}, "do not fit the case"),
        ({"act": [1]}, {"env": {"act": [1]}}, "both axes and env"),
        ({"act": [1]}, {"env": {"A": [object()]}}, "env cannot set"),
        ({"act": [1]}, {"env": {"A": [1]}, "isolate": False}, "Leave isolate"),
        ({"act": [1]}, {"timeout": 0}, "timeout is 0"),
        ({"act": [1]}, {"max_cells": 0}, "max_cells is 0"),
        ({"act": [1]}, {"executor": 4}, "executor is a int"),
        ({"act": [1]}, {"resume": "."}, "Cannot resume"),
        ({"act": [1]}, {"resume": True}, "resume is True"),
    ],
)
def test_bad_input(axes, options, message):
    with pytest.raises(closecall.Error, match=message):
        closecall.sweep(cases.unruly, axes, **options)


@pytest.mark.parametrize(
    ("text", "scheduler", "message"),
    [
        ("AXES = {'n': [1]}", None, "defines no case"),
        ("def case(): pass", None, "nothing to sweep"),
        ("def case(): pass", "bogus://", "an address like"),
    ],
)
def test_bad_case_files(tmp_path, text, scheduler, message):
    (tmp_path / "case.py").write_text(text)
    with pytest.raises(closecall.Error, match=message):
        sweep_case_file(tmp_path / "case.py", resume=None, scheduler=scheduler, timeout=None)


def test_bad_switches():
    with pytest.raises(closecall.Error, match="no switch 'speed'"):
        closecall.switches("speed")
    with pytest.raises(closecall.Error, match="from 1 up"):
        closecall.switches(threads=[0])


def test_a_resume_file_cut_anywhere_loses_only_the_cut_cell(tmp_path):
    ran, path, axes = [], tmp_path / "cells.jsonl", {"n": [1, 2, 3]}

    def case(n):
        ran.append(n)
        return cases.pair(n == 1)

    cells = sweep(case, axes, resume=path).cells
    whole = path.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for length in (0, *ends, *(end + 7 for end in ends[:-1]), *(end - 1 for end in ends[1:])):
        path.write_bytes(whole[:length])
        ran.clear()
        assert sweep(case, axes, resume=path).cells == cells
        assert len(ran) == sum(end > length for end in ends[1:])
        assert path.read_bytes() == whole
    ran.clear()
    assert "3 cells came from" in sweep(case, {"n": [0, 1, 2, 3]}, resume=path).notes[0]
    assert ran == [0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: "my notes", "not a resume file"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "has format 2"),
        (lambda text: text.replace('"case": "', '"case": "0'), "another case"),
        (lambda text: text.replace('["act"]', '["size"]'), "sweep over"),
        (lambda text: text.replace('"identical"', '"fine"'), "Line 2"),
    ],
)
def test_a_foreign_resume_file_is_refused_and_kept(tmp_path, spoil, message):
    path = tmp_path / "cells.jsonl"
    sweep(cases.unruly, {"act": ["fine"]}, resume=path)
    path.write_text(spoilt := spoil(path.read_text()))
    with pytest.raises(closecall.Error, match=message):
        sweep(cases.unruly, {"act": ["fine"]}, resume=path)
    assert path.read_text() == spoilt
