"""A few cases of the benchmark, so that real Trainer and Lightning scripts stay recordable."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.training_scripts.cases import CASES


def test_it_has_twenty_cases_of_each_kind():
    faults = sum(case.phase is not None for case in CASES)
    assert min(faults, len(CASES) - faults) >= 20


@pytest.mark.slow
def test_accumulation_is_cleared_or_placed_in_every_script():
    options = "--only", "micro-batch", "--dtype", "bfloat16", "--show"
    command = [sys.executable, "-m", "benchmarks.training_scripts", *options]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3 cleared" in done.stdout
