"""Trials in worker processes, and the command."""

import ctypes
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import closecall

pytestmark = pytest.mark.slow


def crashes_on_a_view(x):
    return x.sin() if x.is_contiguous() else ctypes.string_at(0)


def hangs_on_a_view(x):
    return x.sin() if x.is_contiguous() else time.sleep(1000)


def test_a_crash_is_a_finding_under_an_executor_too():
    with ThreadPoolExecutor(1) as executor:
        report = closecall.fuzz(
            torch.sin, crashes_on_a_view, torch.randn(2, 3), budget=600, executor=executor
        )
    assert (report.verdict, report.condition) == ("different", "args[0] is a transposed view")
    assert "SIGSEGV" in report.cause


def test_a_hang_is_a_finding():
    report = closecall.fuzz(torch.sin, hangs_on_a_view, torch.randn(2, 3), budget=600)
    assert (report.verdict, report.condition) == ("different", "args[0] is a transposed view")
    assert "hangs" in str(report)


CASE = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": size}) for size in (32, 128)], [])
@triton.jit
def triple(source, target, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, 3 * tl.load(source + places))

def kernel(x):
    assert len(x) % 32 == 0 and x.is_contiguous()
    y = torch.empty_like(x)
    triple[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y)
    return y

def case():
    return {"reference": lambda x: 3 * x, "candidate": kernel, "args": (torch.randn(64),)}
"""


def test_the_command_writes_a_case_that_fails_again(tmp_path):
    pytest.importorskip("triton")
    (tmp_path / "case.py").write_text(CASE)

    def command(*words):
        line = [sys.executable, "-m", "closecall", *words, "--json"]
        done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 1, done.stdout + done.stderr
        return json.loads(done.stdout)

    found = command("fuzz", "case.py", "--case", "failing.py", "--budget", "600")
    assert found["condition"] == "the autotuner picks configuration 2"
    assert found["culprit"]["source"].endswith("case.py:8")
    assert command("run", "failing.py")["culprit"] == found["culprit"]
