"""Time and heap of `compare_state` on large checkpoints and on many tensors (Linux only).

python benchmarks/checkpoints.py size [--gigabytes 4]
python benchmarks/checkpoints.py count
"""

import argparse
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from closecall import compare_state

State = dict[str, torch.Tensor]

# The best of a few runs counts: the first one after writing also pays for a cold cache.
RUNS, ENOUGH_SECONDS = 3, 8

CHANGES: dict[str, Callable[[State], State]] = {
    "identical": lambda state: state,
    "one zeroed": lambda state: state | {"layers.1.weight": 0 * state["layers.1.weight"].abs()},
    "all cast": lambda state: {name: tensor.bfloat16() for name, tensor in state.items()},
    "all renamed": lambda state: {f"t{n}": t for n, t in enumerate(reversed(state.values()))},
    "all tuned": lambda state: {name: t + torch.randn_like(t) / 100 for name, t in state.items()},
    "all unrelated": lambda state: {name: torch.randn_like(t) for name, t in state.items()},
}


def baseline(first: Path, second: Path) -> str:
    one, other = load_file(first), load_file(second)
    equal = [torch.equal(one[name], other[name]) for name in one]
    return f"{sum(equal)} equal"


def closecall(first: Path, second: Path) -> str:
    return str(compare_state(first, second).verdict)


def measure(work: Callable[[Path, Path], str], first: Path, second: Path) -> str:
    """Heap is the peak of anonymous memory, torch's own included. Mapped files are not heap."""
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            found = re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())
            peak.append(int(found[0]))

    threading.Thread(target=watch).start()
    times: list[float] = []
    try:
        while len(times) < RUNS and sum(times) < ENOUGH_SECONDS:
            start = time.perf_counter()
            answer = work(first, second)
            times.append(time.perf_counter() - start)
    finally:
        done.set()
    return f"{min(times):6.2f} s {max(peak) / 1000:5.0f} MB  {answer}"


def write(path: Path, tensors: int, side: int, change: str) -> None:
    torch.manual_seed(0)
    state = {f"layers.{n}.weight": torch.randn(side, side) for n in range(tensors)}
    save_file(CHANGES[change](state), path)
    # Writing back to disk would compete with whatever is measured next.
    os.sync()


def run(folder: Path, tensors: int, side: int, changes: list[str], fresh: bool) -> None:
    """With `fresh`, each step gets a process of its own, so that no heap is inherited."""
    context = multiprocessing.get_context("spawn")
    first, second = folder / "a.safetensors", folder / "b.safetensors"
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1 if fresh else None) as pool:
        pool.submit(write, first, tensors, side, "identical").result()
        for change in changes:
            pool.submit(write, second, tensors, side, change).result()
            for work in (baseline, closecall) if change == "identical" else (closecall,):
                result = pool.submit(measure, work, first, second).result()
                print(f"{tensors:6} tensors  {change:14} {work.__name__:10} {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["size", "count"])
    parser.add_argument("--gigabytes", type=float, default=4, help="of each checkpoint")
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.what == "size":
            tensors = max(2, round(options.gigabytes * 16))
            run(Path(folder), tensors, 4096, options.changes, fresh=True)
        else:
            for tensors in (1_000, 3_000, 10_000):
                run(Path(folder), tensors, 16, options.changes, fresh=False)


if __name__ == "__main__":
    main()
