"""Pairs with a known answer, most of them modelled on public bug reports."""

import importlib
from pathlib import Path

import pytest

import closecall

CASES = Path(__file__).parent / "cases"


def cases(folder, *marks):
    paths = sorted((CASES / folder).glob("*.py"))
    return [pytest.param(f"{folder}.{path.stem}", marks=marks) for path in paths]


SLOW = pytest.mark.slow


@pytest.mark.parametrize("name", [*cases("eager"), *cases("field", SLOW), *cases("opaque", SLOW)])
def test_verdict_and_place(name):
    labels = importlib.import_module(f"tests.cases.{name}")
    report = closecall.compare(**labels.case())
    if labels.VERDICT == "rounding":
        assert report.passed, report
        return
    if getattr(labels, "LIVE", False) and report.verdict == "identical":
        pytest.skip("this library version or processor does not have the fault")
    assert report.verdict == labels.VERDICT, report
    culprit = report.culprit
    named = " ".join(filter(None, (culprit.module, culprit.op, culprit.tensor, culprit.function)))
    assert any(place in named for place in labels.WHERE), report
