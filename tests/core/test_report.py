import gc
import io
import json
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn

from closecall import Error, compare
from closecall.host import progress
from tests.core.models import batch, mlp, rewritten

HOSTILE = "<script>[red]```\x1b[2J"


@pytest.fixture
def report():
    sides = [nn.Sequential() for _ in range(2)]
    for side, slope in zip(sides, (0.1, 0.2), strict=True):
        side.add_module(HOSTILE, nn.LeakyReLU(slope))
    return compare(*sides, batch())


def test_names_stay_text(report, tmp_path):
    assert report.culprit.module == HOSTILE
    assert "<script>[red]```\\x1b[2J" in str(report)
    report.save(tmp_path / "report.html")
    assert "<script>" not in (tmp_path / "report.html").read_text() + report._repr_html_()
    report.save(tmp_path / "report.MD")
    assert "\n````text\n" in (tmp_path / "report.MD").read_text()


def test_json_is_strict():
    data = compare(torch.sin, lambda x: x / 0, torch.randn(4)).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert list(data)[:4] == ["schema", "verdict", "passed", "culprit"]


def test_a_failed_save_loses_nothing(report, tmp_path):
    (tmp_path / "taken.json").mkdir()
    for target in ("taken.json", "absent/report.json", "report.txt"):
        with pytest.raises(Error, match=target):
            report.save(tmp_path / target)
    assert [path.name for path in tmp_path.iterdir()] == ["taken.json"]


def test_a_report_has_no_truth_value(report):
    with pytest.raises(TypeError, match="passed"):
        bool(report)


def test_a_report_holds_no_tensors():
    model = mlp()
    report, weight = compare(model, rewritten(model), batch()), weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert weight() is None
    assert b"torch" not in pickle.dumps([report.tensors, report.notes, report.verdict])


def test_a_changed_top_prediction_is_said():
    report = compare(lambda x: x, lambda x: torch.cat([-x[:1], x[1:]]), torch.randn(8, 5))
    assert "moved in 1 of 8 rows" in str(report)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    compare(torch.sin, torch.cos, torch.randn(4))
    assert ("running the candidate" in stream.getvalue()) == terminal


def test_a_result_of_integers_alone_comes_with_a_warning():
    x = torch.randn(4, 9)
    picks = compare(lambda x: x.argmax(1), lambda x: (x * 1.01).argmax(1), x)
    assert picks.verdict == "identical"
    assert "Integers only" in str(picks).splitlines()[0]
    assert "Integers" not in str(compare(torch.neg, torch.neg, torch.arange(3)))
