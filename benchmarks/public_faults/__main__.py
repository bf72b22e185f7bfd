"""Judge the faults from public reports, and count those that are placed and have a cause."""

import argparse
import sys
from pathlib import Path

import torch

import closecall
from benchmarks.public_faults import attention, layers, losses  # noqa: F401
from benchmarks.public_faults.labels import FAULTS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.public_faults", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="these cases only")
    parser.add_argument("--reports", type=Path, metavar="FOLDER", help="save each report there")
    options = parser.parse_args()
    rows = []
    for fault in sorted(FAULTS, key=lambda fault: fault.build.__name__):
        name = fault.build.__name__
        if options.numbers and int(name.removeprefix("case_")) not in options.numbers:
            continue
        torch.manual_seed(0)
        try:
            report = closecall.compare(**fault.build())
        except Exception as error:  # One case that fails is a miss, and the others still count.
            rows.append((False, False, False))
            print(f"{name}  {error!r}", flush=True)
            continue
        culprit = report.to_dict()["culprit"] or {}
        named = " ".join(filter(None, map(culprit.get, ("module", "op", "tensor", "function"))))
        placed = not report.passed and any(place in named for place in fault.where)
        rows.append((report.verdict == fault.verdict, placed, bool(report.cause)))
        print(
            f"{name}  {report.verdict:12} {'placed' if placed else 'MISPLACED':10} {named}",
            flush=True,
        )
        if options.reports:
            options.reports.mkdir(parents=True, exist_ok=True)
            (options.reports / f"{name}.txt").write_text(f"{report}\n")
    right, placed, caused = map(sum, zip(*rows, strict=True))
    print(f"Of {len(rows)} faults: right verdict {right}, placed {placed}, with a cause {caused}")
    return 0 if right == len(rows) else 1


if __name__ == "__main__":
    sys.exit(main())
