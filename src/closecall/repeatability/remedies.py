"""The switches that make torch repeatable, tried on a side that is not."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from closecall.host.global_state import seeded_and_restored
from closecall.judge.driver import drive
from closecall.repeatability.tally import Tally, repeat
from closecall.types.coverage import Coverage
from closecall.types.errors import SideError
from closecall.types.finding import Finding, Table
from closecall.types.trace import Kind, RunRequest, Side
from closecall.types.wording import size

# A remedy has worked once so many runs agree that luck would do it less often than this.
_LUCK = 0.01
# A rare race would need hundreds of runs for that. A remedy gets this many times the user's.
_MOST_RUNS = 3


class Remedy(NamedTuple):
    code: str
    apply: Callable[[], object]


def _deterministic_cudnn() -> None:
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False


_ALGORITHMS = Remedy(
    "torch.use_deterministic_algorithms(True)", lambda: torch.use_deterministic_algorithms(True)
)
_ONE_THREAD = Remedy("torch.set_num_threads(1)", lambda: torch.set_num_threads(1))
_CUDNN = Remedy("torch.backends.cudnn: deterministic=True, benchmark=False", _deterministic_cudnn)


def with_remedies(finding: Finding, tally: Tally, side: Side) -> Finding:
    share = (max(tally.outcomes.values()) + 1) / (tally.runs + 2)
    needed = 1 + math.ceil(math.log(_LUCK) / math.log(share))
    runs = min(max(needed, tally.runs), _MOST_RUNS * tally.runs)
    if not _still_varies(tally, side, runs):
        note = f"no switch was tried: {runs:,} further runs agreed without one"
        return dataclasses.replace(finding, notes=(*finding.notes, note))
    rows, advice = [], []
    for remedy in _remedies(tally):
        try:
            tried = _tried(remedy, tally, side, runs)
        except SideError as error:
            rows.append((remedy.code, _raises(error)))
            continue
        if tried.varies:
            rows.append((remedy.code, "still varies"))
            continue
        doubt = ", which could be luck" if runs < needed else ""
        rows.append((remedy.code, f"repeats in {runs:,} runs{doubt}"))
        advice.append(remedy.code)
    if not rows:
        return finding
    table = Table(title="Remedies, tried", columns=("switch", "result"), rows=tuple(rows))
    fix = [f"{' or '.join(advice)} made it repeatable"] if advice else []
    return dataclasses.replace(
        finding, tables=(*finding.tables, table), advice=(*finding.advice, *fix)
    )


def with_warnings(finding: Finding, tally: Tally, side: Side) -> Finding:
    """A side that repeats here may not on an idle machine, or on one with other cores."""
    notes = []
    if torch.get_num_threads() == 1 and _devices(tally) == {"cpu"}:
        scope = "On one thread, where a race between threads cannot show."
        finding = finding.covering(Coverage(scope=(scope,)))
    for remedy in _remedies(tally):
        try:
            tried = _tried(remedy, tally, side, 1)
        except SideError as error:
            notes.append(f"under {remedy.code} it {_raises(error)}")
            continue
        tried.add(tally.first)
        if tried.spread:
            worst = max(tried.spread, key=tried.spread.__getitem__)
            name = f"the gradient of {worst.name}" if worst.kind is Kind.GRADIENT else worst.name
            notes.append(
                f"{remedy.code} changes {name} by {size(tried.spread[worst])}, "
                "so another machine may not repeat these bits"
            )
    return dataclasses.replace(finding, notes=(*finding.notes, *notes))


def _still_varies(tally: Tally, side: Side, runs: int) -> bool:
    """Without this control, a side that has merely warmed up would credit every switch."""
    try:
        return _tried(Remedy("", lambda: None), tally, side, runs).varies
    except SideError:
        return True


def _raises(error: SideError) -> str:
    return f"raises: {str(error.__cause__ or error).partition(', but')[0].partition('. ')[0]}"


def _remedies(tally: Tally) -> Iterator[Remedy]:
    if torch.get_deterministic_debug_mode() != 2:
        yield _ALGORITHMS
    if torch.get_num_threads() > 1:
        yield _ONE_THREAD
    if "cuda" in _devices(tally):
        yield _CUDNN


def _devices(tally: Tally) -> set[str]:
    first = tally.first
    results = (result.real for result in first.results.values())
    return {
        t.device.type for t in (*results, *first.inputs.values(), *first.state.tensors.values())
    }


def _tried(remedy: Remedy, tally: Tally, side: Side, runs: int) -> Tally:
    request = RunRequest(backward=tally.first.backward)
    with seeded_and_restored(0):
        remedy.apply()
        return drive(repeat(side, request, runs, "remedy, run", stop_early=True))
