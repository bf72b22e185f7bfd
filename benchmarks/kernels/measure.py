"""One pair, under KernelBench's rule, `compare` and `fuzz`."""

import time
from functools import partial
from typing import NamedTuple

import torch

import closecall
from benchmarks.kernels.pairs import Pair, build
from closecall.fuzzing import make_example
from closecall.types.trace import Kind, RunRequest

# KernelBench draws this many inputs of the example's shape, and compares the outputs.
_DRAWS = 5


class Row(NamedTuple):
    pair: Pair
    allclose_fails: bool
    compare: str
    fuzz: str
    seconds: float
    answer: str


def allclose_fails(pair: Pair) -> bool:
    tolerance = 1e-4 if pair.dtype is torch.float32 else 1e-2
    for seed in range(_DRAWS):
        example, outputs = make_example(build(pair, seed)), []
        for index in (0, 1):
            with example.side(index) as side:
                results = side.run(RunRequest(backward=False)).results
            outputs.append([r.real for key, r in results.items() if key.kind is Kind.OUTPUT])
        if not all(map(partial(torch.allclose, rtol=tolerance, atol=tolerance), *outputs)):
            return True
    return False


def measure(pair: Pair, **options) -> Row:
    torch.set_num_threads(1)
    on_example, started = closecall.compare(**build(pair)), time.monotonic()
    report = closecall.fuzz(**build(pair), **options)
    seconds, answer = time.monotonic() - started, report.to_dict()["summary"]
    if report.verdict == "inconclusive":
        answer = "; ".join(report.to_dict()["unchecked"])
    return Row(pair, allclose_fails(pair), on_example.verdict, report.verdict, seconds, answer)
