"""The parts of the cost benchmark. Each yields the lines that it prints."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import closecall
from benchmarks.cost import pairs, tools
from benchmarks.cost.meter import compared, in_new_process, peak_gigabytes, seconds

PLAIN, FLOAT64 = "Plain", "Native float64 (F)"
VERDICTS = {"identical": "`identical`", "rounding": "`rounding`", "different": "A fault, located"}
CHAIN = 1000
# With the tokens that are generated after it, that makes 32.
_EIGHT_TOKENS = "The ferry left the island before the fog"


def _time_on_model(build: Callable[[str], pairs.Case], what: str) -> tuple[float, float, float]:
    """Seconds of the plain step and of `what`, one after the other, and the peak memory."""
    case = build(what if what in VERDICTS else "rounding")
    plain = seconds(partial(tools.plain, case), 3)
    if what == PLAIN:
        return plain, plain, peak_gigabytes()
    if what == FLOAT64:
        case = tools.in_float64(case)
    work = partial(compared, verdict=what) if what in VERDICTS else tools.others().get(what)
    return plain, seconds(partial(work or tools.plain, case), 2), peak_gigabytes()


def models() -> Iterator[str]:
    builders = {"distilgpt2": pairs.distilgpt2, "ResNet-18": pairs.resnet18}
    yield "| |" + "".join(f" {name}: time | memory |" for name in builders)
    yield "|---" * 5 + "|"
    plain = [in_new_process(_time_on_model, build, PLAIN) for build in builders.values()]
    yield f"| {PLAIN} |" + "".join(f" {time:.1f} s | {peak:.1f} GB |" for time, _, peak in plain)
    for what in (FLOAT64, *VERDICTS, *tools.others()):
        row = f"| {VERDICTS.get(what, what)} |"
        for build, (_, _, plain_peak) in zip(builders.values(), plain, strict=True):
            unit, elapsed, peak = in_new_process(_time_on_model, build, what)
            row += f" {elapsed / unit:.1f} | {peak / plain_peak:.1f} |"
        yield row


def _time_small_things() -> tuple[float, float]:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(CHAIN):
            x = x.sin()
        return x

    x = torch.randn(16, 16)
    pair = {"reference": lambda x: x / 3, "candidate": lambda x: x * (1 / 3), "args": x}
    chains = {"reference": chain, "candidate": lambda x: chain(x) / 3 * 3, "args": x}
    added = seconds(partial(compared, chains, "rounding"), 9) - 2 * seconds(partial(chain, x), 9)
    return seconds(partial(compared, pair, "rounding"), 9), added / (2 * CHAIN)


def small() -> Iterator[str]:
    pair, op = in_new_process(_time_small_things)
    yield f"A pair of small functions: {pair * 1e3:.0f} ms"
    yield f"Added to each tiny op: {op * 1e6:.0f} microseconds"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "closecall", "--help"], check=True, capture_output=True)
    yield f"closecall --help: {time.perf_counter() - start:.2f} s"


def _time_at_size(depth: int, batch: int) -> tuple[float, float]:
    before, case, reports = peak_gigabytes(), pairs.encoder(depth, batch), []
    elapsed = seconds(lambda: reports.append(compared(case, "different")), 2)
    if reports[0].culprit.module != f"{depth // 2}.norm2":
        raise RuntimeError(f"The fault is misplaced:\n{reports[0]}")
    return elapsed, peak_gigabytes() - before


def growth() -> Iterator[str]:
    yield "| Layers | Batch | Time | Added memory |"
    yield "|---" * 4 + "|"
    for depth, batch in ((8, 8), (80, 8), (8, 80)):
        elapsed, memory = in_new_process(_time_at_size, depth, batch)
        yield f"| {depth} | {batch} | {elapsed:.1f} s | {memory:.2f} GB |"


def _time_billion(dtype: torch.dtype) -> tuple[float, float]:
    return seconds(partial(compared, pairs.billion(dtype), "rounding")), peak_gigabytes()


def billion() -> Iterator[str]:
    for dtype in (torch.bfloat16, torch.float32):
        elapsed, peak = in_new_process(_time_billion, dtype)
        yield f"1.24 billion parameters, {dtype} against bfloat16: {elapsed:.0f} s, {peak:.1f} GB"


def _time_folders(reference: Path, candidate: Path) -> tuple[float, float]:
    def work() -> None:
        report = closecall.compare_models(
            reference, candidate, prompts=_EIGHT_TOKENS, attention=("eager", "sdpa")
        )
        if report.verdict != "rounding":
            raise RuntimeError(f"The pair is meant to be rounding, but:\n{report}")

    return seconds(work), peak_gigabytes()


def _folders_of(layers: int) -> str:
    with tempfile.TemporaryDirectory() as root:
        reference, candidate = Path(root, "reference"), Path(root, "candidate")
        for folder in (reference, candidate):
            in_new_process(pairs.save_seven_billion, folder, layers)
        size = sum(file.stat().st_size for file in reference.iterdir()) / 1e9
        elapsed, peak = in_new_process(_time_folders, reference, candidate)
    return f"{layers} blocks, two folders of {size:.1f} GB: {elapsed:.0f} s, {peak:.1f} GB"


def folders() -> Iterator[str]:
    yield from map(_folders_of, (1, 3, 5))


def seven_billion() -> Iterator[str]:
    yield _folders_of(32)


def _memory_of_gelu(approximate: str, verdict: str) -> float:
    def candidate(x: torch.Tensor) -> torch.Tensor:
        return F.gelu(x, approximate=approximate).mul_(3).div_(3)

    before, x = peak_gigabytes(), torch.randn(40_000_000)
    compared({"reference": F.gelu, "candidate": candidate, "args": x}, verdict)
    return (peak_gigabytes() - before) * 1e9 / x.nbytes


def _time_list(length: int) -> float:
    sides = {"reference": lambda x: (x / 3).tolist(), "candidate": lambda x: (x * (1 / 3)).tolist()}
    return seconds(partial(compared, sides | {"args": torch.randn(length)}, "rounding"), 2)


def large() -> Iterator[str]:
    for approximate, verdict in (("none", "rounding"), ("tanh", "different")):
        times = in_new_process(_memory_of_gelu, approximate, verdict)
        yield f"One GELU on 160 MB, {verdict}: {times:.1f} times the input's size"
    for length in (4000, 40_000):
        yield f"A result of {length:,} Python floats: {in_new_process(_time_list, length):.2f} s"
