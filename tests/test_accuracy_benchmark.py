"""The accuracy benchmark's ground truth and scoring, and closecall on a slice of it."""

import copy
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch

from benchmarks.accuracy import measure
from benchmarks.accuracy.architectures import ARCHITECTURES, make_inputs, make_model
from benchmarks.accuracy.judges import Outcome, judge_seed
from benchmarks.accuracy.pairs import OTHER_MATHS, Label, Planted, make_pair
from benchmarks.accuracy.rewrites import REWRITES
from benchmarks.accuracy.side import Side
from benchmarks.accuracy.summary import missed_targets, summarise

SAME_MATHS = OTHER_MATHS / 100
QUICK = ("llama", "convnext")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in ARCHITECTURES]
)
def test_rewrites_keep_the_maths(name):
    architecture, rng = ARCHITECTURES[name], Random(0)
    torch.manual_seed(0)
    reference = Side(make_model(architecture, rng), architecture.inputs)
    inputs = make_inputs(architecture, rng, torch.float32, "cpu")
    exact = measure.run_float64(reference, inputs)
    for rewrite in sorted(architecture.rewrites):
        candidate = copy.deepcopy(reference)
        REWRITES[rewrite](candidate, torch.float32, rng)
        assert measure.gap(exact, measure.run_float64(candidate, inputs)) < SAME_MATHS, rewrite


@pytest.mark.parametrize("seed", range(8))
def test_labels_agree_with_float64(seed):
    pair = make_pair(seed)
    reference, fault = pair.reference, pair.label.fault
    if "cast down" in pair.label.rewrites:
        reference = copy.deepcopy(reference).to(pair.candidate.dtype).float()
    inputs = pair.inputs
    gap = measure.gap(
        measure.run_float64(reference, inputs), measure.run_float64(pair.candidate, inputs)
    )
    if fault and fault.verdict == "different":
        assert gap > OTHER_MATHS / 2, pair.label
    else:
        assert gap < SAME_MATHS, pair.label


def test_a_pair_depends_on_its_seed_alone():
    first = make_pair(0)
    torch.manual_seed(123)
    second = make_pair(0)
    assert first.label == second.label
    assert measure.same_bits(
        measure.run(first.candidate, first.inputs), measure.run(second.candidate, second.inputs)
    )


def outcome(verdict, *places, faulty=True):
    fault = Planted("norm eps", "model.h.1", "", "different", 1e-6) if faulty else None
    answers = {"closecall": verdict, "assert_close": "pass", "same": "fail"}
    return Outcome(Label(7, "gpt2", "float32", (), fault), answers, places)


@pytest.mark.parametrize(
    ("result", "missed"),
    [
        (outcome("different", "model.h.1"), None),
        (outcome("different", "model.h.1.mlp"), None),
        (outcome("rounding", faulty=False), None),
        (outcome("different", "model.h.10"), "located"),
        (outcome("different", "model.h"), "located"),
        (outcome("rounding", "model.h.1"), "missed fault"),
        (outcome("imprecise", faulty=False), "false alarms"),
        (outcome("inconclusive", faulty=False), "inconclusive"),
        (outcome("error", faulty=False), "error"),
    ],
)
def test_scoring(result, missed):
    if missed is None:
        assert missed_targets([result]) == []
    else:
        assert missed in missed_targets([result])[0]
        assert "- 7: gpt2" in summarise([result])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_no_missed_fault_and_no_false_alarm(seed):
    result = judge_seed(seed)
    wrong = result.missed() or result.false_alarm() or result.verdict == "error"
    assert not wrong, f"{result.label}\n{result.report}"


@pytest.mark.slow
def test_the_command_spreads_pairs_over_processes():
    command = [sys.executable, "-m", "benchmarks.accuracy", "--pairs", "2", "--jobs", "2"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "2 pairs" in done.stdout
