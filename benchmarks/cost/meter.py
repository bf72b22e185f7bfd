"""Processor time and peak memory, each figure from a process of its own."""

import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

import closecall

T = TypeVar("T")


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least processor time, which other work on the machine disturbs least."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def compared(case: dict[str, Any], verdict: str) -> closecall.Report:
    report = closecall.compare(**case)
    if report.verdict != verdict:
        raise RuntimeError(f"The pair is meant to be {verdict}, but:\n{report}")
    return report


def in_new_process(work: Callable[..., T], *args: object) -> T:
    """Not through multiprocessing, in whose children torchlens refuses to run."""
    with tempfile.TemporaryDirectory() as folder:
        parcel = Path(folder, "parcel")
        parcel.write_bytes(pickle.dumps((work, args)))
        subprocess.run([sys.executable, "-m", __name__, parcel], check=True)
        return pickle.loads(parcel.read_bytes())


if __name__ == "__main__":
    torch.set_num_threads(1)
    # The first dispatch mode in a process imports the compiler, which takes seconds.
    closecall.compare(torch.sin, torch.cos, torch.ones(1))
    torch.manual_seed(0)
    parcel = Path(sys.argv[1])
    work, args = pickle.loads(parcel.read_bytes())
    parcel.write_bytes(pickle.dumps(work(*args)))
