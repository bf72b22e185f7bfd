"""python -m benchmarks.kernels [--jobs N] [--only WORD]. It needs Triton, and no GPU."""

import argparse
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.kernels.measure import measure
from benchmarks.kernels.pairs import CORRECT, FAULTY
from closecall.fuzzing import BUDGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--only", nargs="*", default=[""], help="pairs whose name or kind has one of these"
    )
    parser.add_argument("--budget", type=float, default=BUDGET)
    parser.add_argument(
        "--in-process", action="store_true", help="save the start of a worker for each pair"
    )
    options = parser.parse_args()
    pairs = [
        p for p in (*FAULTY, *CORRECT) if any(word in f"{p} {p.kind}" for word in options.only)
    ]
    task = partial(measure, budget=options.budget, isolate=not options.in_process)
    tally: dict[str, Counter[str]] = {}
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for row in pool.map(task, pairs):
            print(
                f"{row.pair!s:48}{row.compare:11}{row.fuzz:13}{row.seconds:3.0f} s  {row.answer}",
                flush=True,
            )
            seen = tally.setdefault(row.pair.kind, Counter())
            seen.update(
                pairs=1, allclose=row.allclose_fails, inconclusive=row.fuzz == "inconclusive"
            )
            seen.update(
                {
                    verb: getattr(row, verb) in ("imprecise", "different")
                    for verb in ("compare", "fuzz")
                }
            )
    columns = "pairs", "allclose", "compare", "fuzz", "inconclusive"
    print(f"\n{'Failed by':18}{''.join(f'{column:>14}' for column in columns)}")
    for kind, seen in tally.items():
        print(f"{kind:18}{''.join(f'{seen[column]:14d}' for column in columns)}")


if __name__ == "__main__":
    main()
