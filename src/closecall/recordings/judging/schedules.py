"""What the optimizers' settings and schedules say about the steps after the recorded ones."""

from collections.abc import Iterator

from closecall.recordings.judging.optimizers import (
    alike,
    changed_settings,
    first_step,
    group_pairs,
    settings_of,
)
from closecall.recordings.records import Recordings, Schedule, Step
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.wording import count

# These move the weights at once. If the weights agree all the same, other code makes up for them.
_IMMEDIATE = ("lr", "weight_decay", "eps", "maximize")
# As a share of the peak rate. A rate that is kept in a float32 tensor is this far from a double.
_SAME_RATE = 1e-6


def later_difference(recordings: Recordings, *, resumed: bool) -> Finding | None:
    """A setting or a schedule that will part the runs, though it has not moved a weight yet."""
    for number, steps in enumerate(zip(*(r.steps for r in recordings), strict=False)):
        is_moving = settings_of(steps[REFERENCE], 0).get("lr") not in ("0", "0.0")
        if changes := changed_settings(recordings, number, _IMMEDIATE * is_moving):
            step = first_step(recordings) + number
            return _different("The optimizers have different settings.", "; ".join(changes), step)
    # Settings may differ where a schedule is rebuilt to resume, or is advanced once for each rank.
    by_settings = not resumed and len({r.rank.world_size for r in recordings}) == 1
    for number, (reference, candidate) in _scheduled(recordings):
        old, new = reference.schedule, candidate.schedule
        if not (old and new) or old.idle != new.idle:
            continue
        changes = _schedule_changes(old, new)
        at: int | None = None
        if parting := _parting(reference, candidate):
            row, rates = parting
            at = None if old.idle else first_step(recordings) + number + row
            when = f"after {count(row, 'step')} of the scheduler" if old.idle else f"at step {at}"
            rate = f"{when} it will be {rates[0]:.6g} in the reference and {rates[1]:.6g} in the"
            changes.insert(0, f"{rate} candidate")
        if parting or (changes and by_settings and old.kind == new.kind):
            summary = "The learning rate follows different schedules."
            return _different(summary, "; ".join(changes), at)
    return None


def schedule_coverage(recordings: Recordings) -> Coverage:
    coverage = Coverage()
    if min(recording.version for recording in recordings) < 2:
        scheduled = any(step.schedule for recording in recordings for step in recording.steps)
        return Coverage(skipped=("the schedule, which a file of version 1 lacks",) * scheduled)
    for _, steps in _scheduled(recordings):
        old, new = (step.schedule for step in steps)
        if old and new and old.idle == new.idle:
            rows = min(len(old.rates) - steps[0].position, len(new.rates) - steps[1].position)
            coverage |= Coverage(checked=(f"the learning rate for {count(rows, 'step')}",))
            continue
        side = REFERENCE if old and not (new and old.idle) else CANDIDATE
        own = steps[side].schedule
        if own is None or (len(own.rates) > len(recordings[side].steps) and _is_flat(own)):
            continue
        what = f"later learning rates: only the {ROLES[side]} steps a scheduler, {own.kind}"
        rates = {settings_of(s, 0).get("lr") for s in recordings[1 - side].steps if s.optimizer}
        if len(rates) > 1:
            coverage |= Coverage(skipped=(f"{what}; the {ROLES[1 - side]} sets them otherwise",))
        else:
            advice = "use --skip to record the steps at which the rate changes"
            coverage |= Coverage(gaps=(Gap(what, advice),))
    return coverage


def _scheduled(recordings: Recordings) -> Iterator[tuple[int, tuple[Step, Step]]]:
    """The first step of each optimizer that has a schedule on either side."""
    seen = set()
    both = zip(recordings[REFERENCE].steps, recordings[CANDIDATE].steps, strict=False)
    for number, steps in enumerate(both):
        key = tuple(step.schedule for step in steps)
        if any(key) and key not in seen and all(step.optimizer for step in steps):
            seen.add(key)
            yield number, steps


def _is_flat(schedule: Schedule) -> bool:
    return bool((schedule.rates == schedule.rates[0]).all())


def _parting(reference: Step, candidate: Step) -> tuple[int, list[float]] | None:
    """How many steps from here the rates first differ, and both rates."""
    assert reference.schedule is not None
    assert candidate.schedule is not None
    found = []
    for groups in group_pairs(reference, candidate):
        old = reference.schedule.rates[reference.position :, groups[REFERENCE]]
        new = candidate.schedule.rates[candidate.position :, groups[CANDIDATE]]
        old, new = old[: len(new)], new[: len(old)]
        for row in ((old - new).abs() > _SAME_RATE * old.abs().max()).nonzero()[:1, 0].tolist():
            found.append((row, [float(old[row]), float(new[row])]))
    return min(found, default=None)


def _schedule_changes(old: Schedule, new: Schedule) -> list[str]:
    if old.kind != new.kind:
        return [f"the reference has {old.kind}, the candidate {new.kind}"]
    return [
        f"{name} is {value} in the reference and {new.settings[name]} in the candidate"
        for name, value in old.settings.items()
        if not alike(value, new.settings.get(name, value))
    ]


def _different(summary: str, cause: str, step: int | None) -> Finding:
    return Finding(
        verdict=Verdict.DIFFERENT,
        summary=summary,
        culprit=Culprit(phase="update", step=step),
        cause=cause,
        advice=("give both runs the same optimizer and schedule",),
    )
