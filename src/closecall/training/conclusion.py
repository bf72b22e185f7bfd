"""From what the steps have shown to one finding."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from closecall.training.log import Check, Log
from closecall.training.screen import PLAIN_LIMIT
from closecall.types.coverage import Coverage
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import count, size

# A step in which a near-tie flips is at least this many times noisier than the others.
_UNEVEN = 100


def conclude(log: Log, shortfall: str | None) -> Finding:
    finding = _answer(log)
    notes = (*filter(None, [shortfall]), *finding.notes, *_notes(log, finding))
    checked = (_tally("forward and backward", log.passes), _tally("update", log.updates))
    return dataclasses.replace(
        finding,
        coverage=Coverage(checked=tuple(filter(None, checked))),
        notes=notes,
        tables=(*finding.tables, *log.drift.tables()),
        pictures=dataclasses.replace(finding.pictures, drift=tuple(log.course)),
    )


def _answer(log: Log) -> Finding:
    found, steps = log.decisive, count(log.steps, "step")
    if found and log.failed:
        return found
    if biased := log.bias.finding():
        return biased
    if found and not found.passed:
        return found
    if log.interrupted or found is None:
        done = f"after {steps}, which showed no fault" if log.steps else "in the first step"
        return Finding(verdict=Verdict.INCONCLUSIVE, summary=f"Interrupted {done}.")
    if found.verdict is Verdict.IDENTICAL and not log.parted:
        summary = f"Every compared bit is equal in {steps}."
        return dataclasses.replace(found, summary=summary, culprit=None)
    if not found.verdict.safe:
        return found
    return dataclasses.replace(
        found,
        verdict=Verdict.ROUNDING,
        summary=f"Same maths in {steps}; the runs part only by rounding.",
        detection_limit=max(log.limits[1], log.plain_limit),
        prediction=None,
    )


def _tally(what: str, checks: Counter[Check]) -> str:
    parts = [f"{checks[check]:,} {check}" for check in Check if checks[check]]
    return f"{what}: {', '.join(parts)}" if parts else ""


def _notes(log: Log, finding: Finding) -> Iterator[str]:
    if log.failed:
        yield "the steps after this one were not run"
        return
    if log.interrupted and log.steps:
        yield f"interrupted: nothing is known from step {log.steps:,} on"
    if finding.passed and log.plain_limit:
        yield (
            f"a fault below {size(log.plain_limit)} that lasts only a few steps could have passed; "
            "thorough=True judges every step in full"
        )
    if finding.passed and log.limits[1] > max(PLAIN_LIMIT, _UNEVEN * log.limits[0]):
        yield "the limit is that of the noisiest step; others would have shown far smaller faults"
    if log.idle_steps:
        yield f"every gradient is zero in {count(log.idle_steps, 'step')}, which could show little"
    yield from log.bias.notes()
    if finding.passed:
        yield from log.drift.notes()
