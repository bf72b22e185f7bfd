"""Exit code 1 means "different", so no failure may end with it."""

import pytest
import torch
from typer.testing import CliRunner

import closecall
from closecall.cli import app
from closecall.comparison import cases


def raises(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "told"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "Ran out of memory"),
        (raises(MemoryError()), "Ran out of memory"),
        (raises(torch.OutOfMemoryError("CUDA out of memory")), "Ran out of memory"),
        (raises(KeyError("anything")), "without a verdict by KeyError: 'anything'"),
        (raises(RecursionError()), "without a verdict by RecursionError"),
    ],
)
def test_a_failure_exits_with_2_and_one_line(monkeypatch, fail, told):
    monkeypatch.setattr(cases, "run_case_file", lambda path: fail())
    result = CliRunner().invoke(app, ["run", "case.py"])
    assert result.exit_code == 2
    (line,) = result.output.splitlines()
    assert told in line


def test_the_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"closecall {closecall.__version__}\n")
