"""The whole way: the command line, kernels, compilers and exporters, and a real interpreter."""

import importlib
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import closecall
from closecall.cli import app

CASE = """
import torch

def case():
    print("building")
    return {"reference": torch.sin, "candidate": torch.CANDIDATE, "args": (torch.randn(50),)}
"""


def command(tmp_path, text, output="bug.py"):
    (tmp_path / "case.py").write_text(text)
    arguments = ["shrink", str(tmp_path / "case.py"), "--output", str(tmp_path / output)]
    return CliRunner().invoke(app, arguments)


def assert_fails_alone(path):
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "are not close" in done.stderr


@pytest.mark.slow
def test_the_command_writes_a_script_that_fails(tmp_path):
    result = command(tmp_path, CASE.replace("CANDIDATE", "tanh"))
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith("SHRUNK")
    assert "closecall" not in (tmp_path / "bug.py").read_text().partition("import")[2]
    assert_fails_alone(tmp_path / "bug.py")


@pytest.mark.parametrize(
    ("text", "output", "code", "said"),
    [
        (CASE.replace("CANDIDATE", "sin"), "bug.py", 2, "nothing to shrink"),
        (CASE.replace("CANDIDATE", "sum"), "bug.py", 3, "NOT SHRUNK"),
        (CASE, "case.py", 2, "the case file"),
        (CASE, "bug.txt", 2, "ends in .py"),
        (CASE, "nowhere/bug.py", 2, "is no folder"),
        ("def case(): return {'study': 'runs'}", "bug.py", 2, "Only a pair"),
        ("def case(): return {'reference': abs}", "bug.py", 2, "does not fit"),
        ("def case(): return 3", "bug.py", 2, "returned int"),
    ],
)
def test_the_command_says_why_it_wrote_nothing(tmp_path, text, output, code, said):
    result = command(tmp_path, text, output)
    assert (result.exit_code, said in result.output) == (code, True), result.output
    assert [path.name for path in tmp_path.glob("*.*")] == ["case.py"]
    assert (tmp_path / "case.py").read_text() == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown", "cut"),
    [
        ("custom_op_strided_gradient", "def swish_grad(", "convolution"),
        ("inductor_arange_timestamps", "torch.compile(reference)", "addmm"),
        ("onnx_avg_pool_divisor", "torch.onnx.export(", "convolution"),
    ],
)
def test_a_fault_out_of_the_shadows_sight(name, shown, cut):
    labels = importlib.import_module(f"tests.cases.opaque.{name}")
    case = labels.case()
    if labels.LIVE and closecall.compare(**case).passed:
        pytest.skip("this library version or processor does not have the fault")
    reproducer = closecall.shrink(**case, budget=5)
    assert reproducer.verified, reproducer
    assert shown in reproducer.script
    assert cut not in reproducer.script


UNRULY = """
import os, time, torch, closecall

@torch.library.custom_op("my::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    if x.shape[-1] == 1:
        os.abort()
    if x.shape[-1] == 2:
        time.sleep(3600)
    return torch.from_numpy(x.numpy() * 2.1)

print(closecall.shrink(lambda x: x * 2, twice, torch.randn(64), budget=600))
"""


@pytest.mark.slow
def test_a_kernel_that_aborts_or_hangs_on_small_inputs(tmp_path):
    (script := tmp_path / "shrinks.py").write_text(UNRULY)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("SHRUNK")
    assert "Inputs  4 of 64 elements" in done.stdout
    assert "2 trials crashed or hung" in done.stdout
