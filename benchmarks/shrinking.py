"""How many of the cases labelled `different` in forward or backward shrink, and to what.

python benchmarks/shrinking.py [--keep FOLDER] [--budget SECONDS] [NAME ...]
"""

import argparse
import importlib
import statistics
import sys
import time
from pathlib import Path

import closecall

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "cases"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only cases whose path contains one of these")
    parser.add_argument("--keep", type=Path, help="write the scripts into this folder")
    parser.add_argument("--budget", type=float, default=60.0, help="seconds for each case")
    options = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    lengths, total = [], 0
    for path in sorted(CASES.glob("*/*.py")):
        name = f"{path.parent.name}/{path.stem}"
        if options.names and not any(part in name for part in options.names):
            continue
        labels = vars(importlib.import_module(f"tests.cases.{path.parent.name}.{path.stem}"))
        if labels["VERDICT"] != "different" or labels["PHASE"] not in ("forward", "backward"):
            continue
        total += 1
        case, started = labels["case"](), time.monotonic()
        try:
            reproducer = closecall.shrink(**case, budget=options.budget)
        except closecall.Error as error:
            print(f"{name}: {error}", flush=True)
            continue
        first, *rest = str(reproducer).splitlines()
        if reproducer.script:
            lengths.append(len(reproducer.script.splitlines()))
            first = f"{lengths[-1]} lines"
            if options.keep:
                options.keep.mkdir(parents=True, exist_ok=True)
                reproducer.save(options.keep / path.name)
        details = "; ".join(" ".join(line.split()) for line in (first, *rest))
        print(f"{name} ({time.monotonic() - started:.0f} s): {details}", flush=True)
    median = f"; median {statistics.median(lengths):g} lines" if lengths else ""
    print(f"{len(lengths)} of {total} shrink to a verified script{median}")


if __name__ == "__main__":
    main()
