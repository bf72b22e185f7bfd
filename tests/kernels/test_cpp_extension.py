"""A real C++ extension that writes through raw pointers."""

import copy
from pathlib import Path

import pytest

import closecall
from closecall.comparison.cases import load_case_file

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "cpp_convolution_call.py"


@pytest.fixture(scope="module")
def case():
    return load_case_file(EXAMPLE).case


def swapped(arguments):
    return arguments | {"reference": arguments["candidate"], "candidate": arguments["reference"]}


@pytest.mark.parametrize("order", [dict, swapped])
@pytest.mark.parametrize(("stale", "bias"), [(False, False), (False, True), (True, True)])
def test_a_buffer_that_is_filled_first_is_rounding(case, stale, bias, order):
    report = closecall.compare(**order(case(stale=stale, bias=bias)))
    assert report.verdict == "rounding"
    assert report.to_dict()["detection_limit"] < 1e-4


@pytest.mark.parametrize("order", [dict, swapped])
def test_a_stale_buffer_is_different_and_the_kernel_is_named(case, order):
    report = closecall.compare(**order(case(stale=True)))
    assert (report.verdict, report.culprit.module) == ("different", "conv")
    assert "raw pointer" in report.culprit.op
    assert "cpp_convolution_kernel.py" in report.culprit.source


def test_the_kernel_on_both_sides(case):
    sound = case()
    sound["reference"] = copy.deepcopy(sound["candidate"])
    assert closecall.compare(**sound).verdict == "identical"
    report = closecall.compare(**sound | {"candidate": case(stale=True)["candidate"]})
    assert (report.verdict, report.culprit.module) == ("different", "conv")
