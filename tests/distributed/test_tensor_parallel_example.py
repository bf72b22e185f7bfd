import pytest

import closecall
from examples.tensor_parallel_mlp import case


@pytest.mark.slow
@pytest.mark.usefixtures("shared_ranks")
def test_each_fault_is_placed():
    assert closecall.compare(**case()).verdict == "rounding"
    for fault, place in (("all-reduce", "down"), ("bias", "down"), ("replica", "norm")):
        report = closecall.compare(**case(fault))
        assert (report.verdict, report.culprit.module) == ("different", place), report
        assert report.culprit.rank == (fault == "replica")
