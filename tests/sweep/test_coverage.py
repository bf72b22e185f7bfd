"""A sweep passes only if every cell ran, and says what its cells left out."""

import copy
import functools
import importlib
import json
import sys

import pytest
import torch
from torch import nn

import closecall
from closecall.sweeps.conditions import search
from tests.sweep import cases


def sweep(case, axes, **options):
    return closecall.sweep(case, axes, isolate=False, **options)


@pytest.mark.slow
def test_the_one_faulty_cell_of_a_large_grid_is_found():
    def case(n):
        candidate = lambda x: x.sum() + (n == 577)  # noqa: E731
        return {"reference": torch.sum, "candidate": candidate, "args": torch.ones(n)}

    assert sweep(case, {"n": range(1, 601)}).conditions["different"] == "n == 577"


AXES = {"a": range(8), "b": range(8), "flag": [True, False]}


@pytest.mark.slow
def test_a_sample_without_a_fault_is_no_pass(monkeypatch):
    monkeypatch.setattr(search, "SMALL_GRID", 10)
    sampled = sweep(lambda a, b, flag: cases.pair(False), AXES, max_cells=100)
    assert (sampled.verdict, sampled.passed) == ("inconclusive", False)
    assert sampled.to_dict()["unchecked"] == [f"{128 - len(sampled.cells)} cells did not run"]
    assert "max_cells=128" in str(sampled)

    ran = [cell.point for cell in sampled.cells]
    points = ({"a": a, "b": b, "flag": True} for a in range(8) for b in range(8))
    missed = next(point for point in points if point not in ran)
    whole = sweep(lambda **point: cases.pair(point == missed), AXES)
    assert [cell.point for cell in whole.cells if not cell.passed] == [missed]


def test_the_scope_of_the_cells_joins_the_first_line(tmp_path):
    def case(frozen):
        model = nn.Linear(3, 2)
        port = copy.deepcopy(model).requires_grad_(not frozen)
        return {"reference": model, "candidate": port, "args": torch.ones(3)}

    for _ in ("run", "resumed"):
        result = sweep(case, {"frozen": [False, True]}, resume=tmp_path / "cells.jsonl")
        assert result.passed
        assert "In 1 of them: Forward only" in str(result).splitlines()[0]


def test_a_resume_file_with_only_the_first_fields_of_format_1(tmp_path):
    path = tmp_path / "cells.jsonl"
    sweep(cases.unruly, {"act": ["fine"]}, resume=path)
    header, first = path.read_text().splitlines()
    cell = {
        "point": json.loads(first)["point"],
        "timeout": 600.0,
        "label": "rounding",
        "summary": "Same maths; the sides differ only by rounding.",
        "passed": True,
        "culprit": None,
        "notes": [],
    }
    header = json.dumps(
        {k: v for k, v in json.loads(header).items() if k not in ("flags", "sources")}
    )
    path.write_text(f"{header}\n{json.dumps(cell)}\n")
    assert sweep(cases.unruly, {"act": ["fine"]}, resume=path).verdict == "rounding"


def test_passes_are_not_resumed_for_other_code_or_other_flags(tmp_path, monkeypatch):
    (kernel := tmp_path / "swept_kernel.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "swept_kernel", importlib.import_module("swept_kernel"))
    resume = functools.partial(sweep, cases.unruly, {"act": ["ok"]}, resume=tmp_path / "cells")
    resume()
    with torch.autocast("cpu"), pytest.raises(closecall.Error, match="other backend flags"):
        resume()
    kernel.write_text("SCALE = 3")
    with pytest.raises(closecall.Error, match=r"swept_kernel\.py was changed"):
        resume()


@pytest.mark.slow
def test_a_switch_that_cannot_reach_the_candidate_is_no_pass():
    jax = pytest.importorskip("jax")
    case = {"reference": torch.sin, "candidate": jax.jit(jax.numpy.sin), "args": torch.ones(4)}
    result = sweep(lambda: case, closecall.switches("onednn"))
    assert result.conditions["inconclusive"] == "not onednn"
    assert any("cannot reach the candidate" in note for note in result.notes)
