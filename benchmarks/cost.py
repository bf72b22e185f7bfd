"""What a whole `compare` costs, as a multiple of one plain forward and backward of both sides.

python -m benchmarks.cost
"""

import argparse
import copy
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import nn

import closecall

Case = dict[str, Any]
VERDICTS = ("identical", "rounding", "different")


def distilgpt2(verdict: str) -> Case:
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    reference = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    candidate = copy.deepcopy(reference)
    if verdict != "identical":
        candidate.set_attn_implementation("sdpa")
    if verdict == "different":
        candidate.transformer.h[2].ln_1.eps = 1e-6
    ids = torch.randint(50_000, (2, 128))
    return {
        "reference": reference,
        "candidate": candidate,
        "kwargs": {"input_ids": ids, "labels": ids},
        "select": lambda output: output.loss,
    }


def resnet18(verdict: str) -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = [64, 128, 256, 512]
    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=sizes, num_labels=1000)
    reference = ResNetForImageClassification(config).eval()
    candidate = copy.deepcopy(reference)
    if verdict != "identical":
        candidate.to(memory_format=torch.channels_last)
    if verdict == "different":
        [m for m in candidate.modules() if isinstance(m, nn.BatchNorm2d)][9].eps = 1e-6
    return {
        "reference": reference,
        "candidate": candidate,
        "kwargs": {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)},
        "select": lambda output: output.loss,
    }


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Processor time, which other work on the machine disturbs least."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def both_steps(case: Case, dtype: torch.dtype) -> Callable[[], None]:
    sides = [case[role].to(dtype) for role in ("reference", "candidate")]
    kwargs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in case["kwargs"].items()}

    def run() -> None:
        for side in sides:
            side.zero_grad()
            case["select"](side(**kwargs)).backward()

    return run


def measure(build: Callable[[str], Case], what: str) -> tuple[float, int]:
    """Seconds and peak memory, in a process of its own."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if what in VERDICTS:
        # The first dispatch mode in a process imports the compiler, which takes seconds.
        closecall.compare(torch.sin, torch.cos, torch.ones(1))
        case, found = build(what), []
        elapsed = seconds(lambda: found.append(closecall.compare(**case).verdict))
        assert found == [what], found
    else:
        elapsed = seconds(both_steps(build("rounding"), getattr(torch, what)), repeats=2)
    return elapsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def model_row(build: Callable[[str], Case]) -> str:
    context, found = multiprocessing.get_context("spawn"), {}
    for what in ("float32", "float64", *VERDICTS):
        with ProcessPoolExecutor(1, mp_context=context) as pool:
            found[what] = pool.submit(measure, build, what).result()
    plain, memory = found.pop("float32")
    ratios = [f"{elapsed / plain:.1f}" for elapsed, _ in found.values()]
    peak = max(used for _, used in found.values()) / memory
    return f"| {build.__name__} | {plain:.1f} s | {' | '.join(ratios)} | {peak:.1f} |"


def small_things() -> list[str]:
    torch.set_num_threads(1)
    x = torch.randn(16, 16)
    pair = seconds(lambda: closecall.compare(lambda x: x / 3, lambda x: x * (1 / 3), x), 5)
    command = [sys.executable, "-m", "closecall", "--help"]
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    help_time = time.perf_counter() - start

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(1000):
            x = x.sin()
        return x

    long = seconds(lambda: closecall.compare(chain, lambda x: chain(x) / 3 * 3, x), 2)
    return [
        f"A pair of small functions: {pair * 1e3:.0f} ms",
        f"Tiny ops: {long / 2000 * 1e6:.0f} microseconds each",
        f"closecall --help: {help_time:.2f} s",
    ]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(*small_things(), "", sep="\n")
    print(
        "| Model | Plain | Native float64 | identical | rounding | Fault, located | Peak memory |"
    )
    print("|---" * 7 + "|")
    for build in (distilgpt2, resnet18):
        print(model_row(build), flush=True)
