"""Record Trainer, Lightning and torchrun scripts with a change, and count closecall's answers.

Exits with 1 if a target is missed.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import closecall
from benchmarks.training_scripts.cases import CASES, Case
from benchmarks.training_scripts.recorder import Run

_CLEARED, _PLACED = 0.95, 0.90
_QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def _run(case: Case, options: str, dtype: str, folder: Path, processor: str) -> Run:
    home = folder / f"{case.script}-{dtype}"
    home.mkdir(parents=True, exist_ok=True)
    name = hashlib.sha256(f"{options} {processor}".encode()).hexdigest()[:12]
    return Run(case.script, f"{options} dtype={dtype}", str(home / f"{name}.closecall"))


def _record(runs: list[Run], jobs: int, processor: str) -> None:
    """In a fresh interpreter, because torch chooses its instruction set when it starts."""
    paths = {run: Path(run.path) for run in runs}
    missing = [run for run, p in paths.items() if not any(p.parent.glob(f"{p.stem}*.closecall"))]
    variables = os.environ | _QUIET | ({"ATEN_CPU_CAPABILITY": processor} if processor else {})
    command = [sys.executable, "-m", "benchmarks.training_scripts.recorder", str(jobs)]
    if missing:
        subprocess.run(command, input=json.dumps(missing), text=True, env=variables, check=True)


def _judge(case: Case, reference: Run, candidate: Run) -> tuple[str, str]:
    """What became of the case, and the report."""
    try:
        report = closecall.compare_recordings(reference.path, candidate.path)
    except closecall.Error as error:
        return "error", str(error)
    if report.verdict == "inconclusive":
        return "inconclusive", str(report)
    if case.phase is None:
        return "cleared" if report.passed else "false alarm", str(report)
    if report.passed:
        return "passed", str(report)
    told = f"{report.to_dict()['summary']} {report.culprit} {report.cause}"
    placed = report.culprit and report.culprit.phase == case.phase and case.words in told
    return "placed" if placed else "misplaced", str(report)


def _summarise(answers: list[tuple[Case, str, str]]) -> bool:
    """Prints the counts, and returns whether every target is met."""
    met = True
    for dtype in (*dict.fromkeys(dtype for _, dtype, _ in answers), "both"):
        own = [(case, answer) for case, its, answer in answers if dtype in (its, "both")]
        harmless = [answer for case, answer in own if case.phase is None]
        faults = [answer for case, answer in own if case.phase]
        print(
            f"{dtype:9} harmless: {harmless.count('cleared')} of {len(harmless)} cleared, "
            f"{harmless.count('false alarm')} false alarms; faults: {faults.count('passed')} of "
            f"{len(faults)} passed, {faults.count('placed')} placed"
        )
        met = (
            harmless.count("cleared") >= _CLEARED * len(harmless)
            and faults.count("placed") >= _PLACED * len(faults)
            and "passed" not in faults
        )
    return met


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.training_scripts", description=__doc__)
    parser.add_argument("--jobs", type=int, default=1, help="processes (default: 1)")
    parser.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="(default: both)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep and reuse the recordings")
    parser.add_argument("--show", action="store_true", help="print the report of each miss")
    parser.add_argument(
        "--other-processor", action="store_true", help="run the candidates without AVX kernels"
    )
    options = parser.parse_args()
    if options.jobs < 1 or not (cases := [case for case in CASES if options.only in case.name]):
        parser.error("--jobs must be positive, and --only must be part of some case's name")
    torch.set_num_threads(1)
    other = "default" if options.other_processor else ""
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        pairs = {
            (case, dtype): (
                _run(case, case.reference, dtype, folder, ""),
                _run(case, case.candidate, dtype, folder, other),
            )
            for dtype in ([options.dtype] if options.dtype else ["float32", "bfloat16"])
            for case in cases
        }
        references, candidates = map(list, zip(*pairs.values(), strict=True))
        _record(references if other else references + candidates, options.jobs, "")
        _record(candidates if other else [], options.jobs, other)
        answers = []
        for (case, dtype), runs in pairs.items():
            answer, report = _judge(case, *runs)
            answers.append((case, dtype, answer))
            print(f"{answer:13} {dtype:9} {case.name}", flush=True)
            if options.show and answer not in ("cleared", "placed"):
                print(report, end="\n\n")
    return 0 if _summarise(answers) else 1


if __name__ == "__main__":
    sys.exit(main())
