"""Judge seeded pairs of models, and count closecall's mistakes beside those of PyTorch's checks.

Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from rich.console import Console
from rich.progress import track

from benchmarks.accuracy.judges import JUDGES, Outcome, judge_seed, prepare_process
from benchmarks.accuracy.summary import missed_targets, summarise


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def _judge_all(seeds: range, jobs: int, device: str) -> Iterator[Outcome]:
    judge = partial(judge_seed, device=device)
    if jobs == 1:
        yield from map(judge, seeds)
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, prepare_process) as pool:
        yield from pool.map(judge, seeds)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--pairs", type=_positive, default=1000, help="how many (default: 1000)")
    parser.add_argument("--jobs", type=_positive, default=1, help="processes (default: 1)")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one pair's full report")
    parser.add_argument("--device", default="cpu", help="such as cuda (default: cpu)")
    options = parser.parse_args()
    prepare_process()

    if options.show is not None:
        outcome = judge_seed(options.show, options.device)
        answers = ", ".join(f"{judge}: {outcome.answers[judge]}" for judge in JUDGES)
        print(outcome.label, answers, "", outcome.report, sep="\n")
        return 0

    seeds = range(options.first, options.first + options.pairs)
    judged, console = _judge_all(seeds, options.jobs, options.device), Console(stderr=True)
    outcomes = list(track(judged, "Judging", len(seeds), console=console, transient=True))
    print(summarise(outcomes))
    return 1 if missed_targets(outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
