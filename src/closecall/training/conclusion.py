"""From what the steps have shown to one finding."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from closecall.training.log import Log
from closecall.training.screen import PLAIN_LIMIT, Check
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import ROLES
from closecall.types.wording import count, size, some

# A step in which a near-tie flips is at least this many times noisier than the others.
_UNEVEN = 100


def conclude(log: Log, batches: Coverage) -> Finding:
    finding = _answer(log)
    checked = (_tally("forward and backward", log.passes), _tally("update", log.updates))
    coverage = Coverage(checked=tuple(filter(None, checked))) | log.coverage | batches
    if finding.passed:
        coverage |= _of_progress(log)
    finding = dataclasses.replace(finding, coverage=coverage)
    return dataclasses.replace(
        finding,
        notes=(*finding.notes, *_notes(log, finding)),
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
    if found.verdict is Verdict.IDENTICAL and not log.bits_differ:
        summary = f"Every compared bit is equal in {steps}."
        return dataclasses.replace(found, summary=summary, culprit=None)
    if not found.verdict.safe:
        return found
    return dataclasses.replace(
        found,
        verdict=Verdict.ROUNDING,
        summary=f"Same maths in {steps}; the runs differ only by rounding.",
        detection_limit=max(log.limits[1], log.screen_limit),
        prediction=None,
    )


def _of_progress(log: Log) -> Coverage:
    """Two runs in which nothing is learnt agree whatever their code is."""
    if log.idle_steps == log.steps:
        gap = Gap("every gradient is zero in every step", "check loss= and the batches")
        return Coverage(gaps=(gap,))
    if not log.weights_moved:
        gap = Gap("no step changed a weight", "raise the learning rate, or take more steps")
        return Coverage(gaps=(gap,))
    if log.unlike_state:
        what = f"the optimizers' {some(log.unlike_state)} differ, although the weights agree"
        return Coverage(gaps=(Gap(what, "check the settings of averages that they keep"),))
    idle = f"backward and update in {count(log.idle_steps, 'step')} whose gradients are all zero"
    return Coverage(skipped=(idle,) if log.idle_steps else ())


def _tally(what: str, checks: Counter[Check]) -> str:
    parts = [f"{checks[check]:,} {check}" for check in Check if checks[check]]
    return f"{what}: {', '.join(parts)}" if parts else ""


def _notes(log: Log, finding: Finding) -> Iterator[str]:
    if log.failed:
        yield "the steps after this one were not run"
        return
    if log.interrupted and log.steps:
        yield f"interrupted: nothing is known from step {log.steps:,} on"
    if finding.passed and log.screen_limit:
        yield (
            f"a fault below {size(log.screen_limit)} that only a few batches set off could have "
            "passed; thorough=True judges every step"
        )
    if finding.passed and log.limits[1] > max(PLAIN_LIMIT, _UNEVEN * log.limits[0]):
        yield "the limit is that of the noisiest step; others would have shown far smaller faults"
    for role, overflows in zip(ROLES, log.overflows, strict=True):
        if overflows:
            yield (
                f"the {role}'s scaled gradients overflowed {count(overflows, 'time')}; "
                "the batch was then repeated at the lower scale, not dropped"
            )
    yield from log.bias.notes()
    if finding.passed:
        yield from log.drift.notes()
