"""The coverage figures: `python -m tests.shadow.sweep [ENTRY ...]`."""

import contextlib
import sys
import textwrap
import warnings
from collections import defaultdict
from enum import StrEnum

import torch

from closecall.types.errors import Error
from closecall.types.graph import Origin
from closecall.types.precision import FLOAT32
from closecall.types.trace import Trace, Watch
from tests.shadow import databases
from tests.shadow.databases import Entry
from tests.shadow.native import (
    PERTURBATIONS,
    TOLERANCE,
    EmptyMode,
    Program,
    gap,
    same_real,
    unshadowed_ops,
)

# A gap this large is another sign or branch, and not the rounding of one op.
_JUMP = 0.05


class Outcome(StrEnum):
    """From worst to best. An entry gets the worst outcome of its samples."""

    CRASHED = "crashed"
    DISTURBED = "disturbed"
    WRONG = "wrong"
    UNSHADOWED = "unshadowed"
    ADRIFT = "pinned shadow far from the real result"
    OTHER_DRAWS = "not comparable: float64 draws other random numbers"
    COVERED = "covered"
    OF_THE_DTYPE = "not comparable: defined by the spacing of a dtype"
    UNINITIALISED = "not comparable: returns uninitialised memory"
    NO_RUN = "not comparable: does not run in both dtypes on a CPU"

    @property
    def comparable(self) -> bool:
        return not self.startswith("not comparable")


Tally = dict[Outcome, dict[str, str]]


def check(program: Program, *, perturbation: bool) -> tuple[Outcome, str]:
    try:
        plain, native = program.run(), program.native()
    except (Error, NotImplementedError) as error:
        return Outcome.NO_RUN, str(error)
    try:
        exact, pinned = program.run(Watch.EXACT), program.run(Watch.PINNED, fingerprints=False)
        for noise in PERTURBATIONS if perturbation else ():
            program.run(Watch.PINNED, perturbation=noise, off_ties=True, fingerprints=False)
    except Exception as error:
        return Outcome.CRASHED, str(error)
    if not _undisturbed(program, plain, pinned, exact):
        return Outcome.DISTURBED, ""
    if unshadowed := unshadowed_ops(exact) or unshadowed_ops(pinned):
        return Outcome.UNSHADOWED, ", ".join(unshadowed)
    distance, drift = gap(exact, native), gap(pinned, plain)
    if distance >= TOLERANCE and not _draws_variates(exact):
        return Outcome.WRONG, f"{distance:.1e}"
    if drift > _JUMP and pinned.precision.roundoff <= FLOAT32.roundoff:
        return Outcome.ADRIFT, f"{drift:.1e}"
    return Outcome.COVERED if distance < TOLERANCE else Outcome.OTHER_DRAWS, ""


def _undisturbed(program: Program, plain: Trace, pinned: Trace, exact: Trace) -> bool:
    """An exact run that met a near-tie is meant to leave the real path."""
    watches = [Watch.PINNED] if exact.flips or exact.reads else [Watch.PINNED, Watch.EXACT]
    if all(same_real(observed, plain) for observed in (pinned, exact)[: len(watches)]):
        return True
    # The bits of `lstsq` depend on memory that it does not initialise; this mode fills it.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with EmptyMode():
            plain = program.run()
        return all(same_real(program.run(watch), plain) for watch in watches)
    finally:
        torch.use_deterministic_algorithms(False)


def _draws_variates(trace: Trace) -> bool:
    """Dropout's masks are the same in every dtype, so they are no excuse."""
    draws = [node for node in trace.nodes if node.origin is Origin.RANDOM and node.roundoff]
    return any(node.op not in ("aten.bernoulli_", "aten.native_dropout") for node in draws)


def sweep(entries: list[Entry], dtype: torch.dtype, samples: int, *, perturbation: bool) -> Tally:
    tally: Tally = defaultdict(dict)
    for entry in entries:
        found = [(Outcome.NO_RUN, "")]
        if "empty" in entry.name:
            found = [(Outcome.UNINITIALISED, "")]
        elif entry.name.split()[0] in ("half", "chalf", "bfloat16", "nextafter"):
            found = [(Outcome.OF_THE_DTYPE, "")]
        else:
            with warnings.catch_warnings(action="ignore"), databases.unseeded():
                programs = []
                with contextlib.suppress(NotImplementedError):
                    programs = list(entry.programs(dtype, samples))
                found[:0] = [
                    check(p, perturbation=perturbation and not i) for i, p in enumerate(programs)
                ]
        outcome, detail = min(found, key=lambda pair: list(Outcome).index(pair[0]))
        tally[outcome][entry.name] = detail
    return tally


def covered_share(tally: Tally) -> float:
    return len(tally[Outcome.COVERED]) / sum(len(v) for k, v in tally.items() if k.comparable)


def describe(title: str, tally: Tally) -> str:
    comparable = sum(len(names) for outcome, names in tally.items() if outcome.comparable)
    lines = [f"{title}: {len(tally[Outcome.COVERED])} of {comparable} comparable entries covered"]
    for outcome in Outcome:
        names = tally[outcome]
        if not outcome.comparable and names:
            lines.append(f"  {outcome} ({len(names)}): {textwrap.shorten(', '.join(names), 500)}")
        elif outcome is not Outcome.COVERED:
            lines += [f"  {outcome}: {name} {detail[:200]}" for name, detail in names.items()]
    return "\n".join(lines)


# Title -> entries, dtype, samples of each, and whether the first sample is also shaken.
SUITES = {
    "OpInfo, float32": (databases.op_entries, torch.float32, 4, True),
    "ModuleInfo, float32": (databases.module_entries, torch.float32, 2, True),
    "OpInfo in place, float32": (databases.in_place_entries, torch.float32, 2, False),
    "OpInfo, bfloat16": (databases.op_entries, torch.bfloat16, 1, False),
}


def run_suite(title: str, only: list[str] | None = None) -> Tally:
    entries, dtype, samples, perturbation = SUITES[title]
    chosen = [entry for entry in entries() if not only or entry.name.split()[0] in only]
    return sweep(chosen, dtype, samples, perturbation=perturbation)


if __name__ == "__main__":
    for title in SUITES:
        print(describe(title, run_suite(title, sys.argv[1:])), flush=True)
