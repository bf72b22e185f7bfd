"""False alarms, faults caught and faults placed on quantised models, beside simple thresholds.

    python -m benchmarks.quantised --seed 5

Seeds 0 to 4 were used while the checks were written.
"""

import argparse
import random
import re
import time
import warnings
from collections import Counter
from typing import NamedTuple

import torch

import closecall
from benchmarks.quantised.cases import SETUPS, Setup, cases


class Result(NamedTuple):
    setup: Setup
    fault: str | None
    verdict: str
    placed: bool
    # What a threshold would be set on. Larger is worse.
    scores: dict


def passes_taken(arguments, seconds):
    """In plain forward passes of both sides, the quickest of three."""
    times = []
    for _ in range(3):
        start = time.process_time()
        with torch.no_grad():
            arguments["reference"](*arguments["args"]), arguments["candidate"](*arguments["args"])
        times.append(time.process_time() - start)
    return seconds / min(times)


def measure(setup, case):
    start = time.process_time()
    report = closecall.compare(**case.arguments)
    seconds, told = time.process_time() - start, report.to_dict()
    culprit, damage = told["culprit"] or {}, told["damage"] or {}
    named = (culprit.get("module") or "", (culprit.get("tensor") or "").removesuffix(".weight"))
    errors = [row[2] for table in told["tables"] for row in table["rows"]]
    scores = {
        "worst layer's signal-to-noise ratio": max(errors, default=None),
        "output's signal-to-noise ratio": damage.get("error"),
        "KL divergence": damage.get("kl"),
    }
    result = Result(setup, case.fault, report.verdict, case.place in named, scores)
    line = f"{setup.model}, {setup.format}: {case.fault or 'correct'}: {report.verdict}"
    line += f", {seconds:.1f} s"
    if setup.model == "SmolLM2":
        line += f", {passes_taken(case.arguments, seconds):.1f} plain passes"
    right = report.verdict == "different" and result.placed if case.fault else report.passed
    why = report.cause or told["unchecked"]
    print(
        line if right else f"{line}\n    planted in {case.place}; found {named}: {why}", flush=True
    )
    return result


def by_threshold(results, score):
    """The tightest threshold without a false alarm, set in hindsight for each model and width."""

    def group(result):
        return result.setup.model, bool(re.search(r"4|NBits", result.setup.format))

    scored = [result for result in results if result.scores[score] is not None]
    limits = {}
    for result in (result for result in scored if not result.fault):
        limits[group(result)] = max(limits.get(group(result), 0), float(result.scores[score]))
    faulty = [result for result in scored if result.fault and group(result) in limits]
    return sum(float(r.scores[score]) > limits[group(r)] for r in faulty), len(faulty)


def summarise(results):
    usual = [result for result in results if not result.setup.meets_outliers]
    correct, faulty = [r for r in usual if not r.fault], [r for r in results if r.fault]
    caught = [result for result in faulty if result.verdict == "different"]
    for title, group in (("Correct", correct), ("Faulty", faulty)):
        print(f"{title}: {len(group)}, {dict(Counter(result.setup.model for result in group))}")
    print(f"False alarms: {sum(r.verdict != 'rounding' for r in correct)} of {len(correct)}")
    print(f"Caught: {len(caught)} of {len(faulty)}; placed: {sum(r.placed for r in caught)}")
    apart = Counter(str(r.verdict) for r in results if r.setup.meets_outliers and not r.fault)
    print(f"Correct, with one scale for activations that have outliers: {dict(apart)}")
    for score in results[0].scores:
        print("A threshold on the {} catches {} of {}".format(score, *by_threshold(usual, score)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for 'model, format'")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    results = []
    for setup in (s for s in SETUPS if re.search(options.only, f"{s.model}, {s.format}")):
        rng = random.Random(f"{options.seed} {setup.model} {setup.format}")
        results += [measure(setup, case) for case in cases(setup, rng)]
    summarise(results)


if __name__ == "__main__":
    main()
