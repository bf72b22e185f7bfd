"""Why a resumed run does not continue the original: what it failed to restore."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from closecall.recordings.judging.optimizers import changed_settings, first_step
from closecall.recordings.judging.starts import Start
from closecall.recordings.judging.window import Window
from closecall.recordings.records import Recordings, Role
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.wording import count

# A cast to bfloat16 on saving moves the norm of a state by less than this.
_SAME_NORM = 1e-2
# With these equal, one state of a generator gives the same numbers.
_DECIDE_DRAWS = ("torch", "devices")


class _Loss(NamedTuple):
    what: str
    evidence: str
    advice: str
    culprit: Culprit


def no_common_step(window: Window) -> Finding | None:
    """For recordings of different stretches of a run. The optimizer's step count shows which."""
    recordings = window.recordings
    done = [int(recording.steps[0].state.get("step", 0)) for recording in recordings]
    if window.disjoint and window.resumed is not None:
        early = 1 - window.resumed
        optimized = sum(bool(step.optimizer) for step in recordings[early].steps)
        skip = recordings[early].first_step + optimized - recordings[1 - early].first_step
    elif done[REFERENCE] != done[CANDIDATE] and min(r.version for r in recordings) > 1:
        early = done.index(min(done))
        skip = recordings[early].first_step + max(done) - min(done)
    else:
        return None
    return Finding(
        verdict=Verdict.INCONCLUSIVE,
        summary="The two recordings have no step in common.",
        cause=f"the {ROLES[1 - early]} starts later, from weights that no recorded step of the "
        f"{ROLES[early]} starts from",
        advice=(f"record the {ROLES[early]} with --skip {skip}",),
    )


def explained(finding: Finding, window: Window, unlike: list[Start]) -> Finding:
    """`unlike` are the starting values that differ."""
    if window.resumed is None or finding.passed:
        return finding
    recordings, resumed = window.recordings, window.resumed
    lost = [*_in_starts(recordings, unlike), *_in_optimizers(recordings, resumed)]
    if not lost or any(start.sides[resumed].role is Role.WEIGHT for start in unlike):
        return finding
    *others, last = dict.fromkeys(loss.what for loss in lost)
    listed = f"{', '.join(others)} and {last}" if others else last
    first = min((loss.culprit for loss in lost), key=lambda culprit: culprit.step or 0)
    return dataclasses.replace(
        finding,
        verdict=Verdict.DIFFERENT,
        summary=f"The {ROLES[resumed]} resumes the {ROLES[1 - resumed]}, but lost {listed}.",
        culprit=first,
        cause="; ".join(loss.evidence for loss in lost),
        advice=tuple(dict.fromkeys(loss.advice for loss in lost)),
    )


def _in_starts(recordings: Recordings, unlike: list[Start]) -> Iterator[_Loss]:
    def first_of(role: Role) -> tuple[str, int] | None:
        sources = (start.sides[REFERENCE] for start in unlike)
        found = next((source for source in sources if source.role is role), None)
        return None if found is None else (found.stem, first_step(recordings) + found.step)

    data, draw = first_of(Role.INPUT), first_of(Role.DRAW)
    if data:
        yield _Loss(
            "its place in the data",
            f"{data[0]} holds other samples at step {data[1]}",
            "skip the batches that were consumed, or restore the sampler's state",
            Culprit(phase="state", tensor=data[0], step=data[1]),
        )
    alike = all(len({r.environment.get(key) for r in recordings}) == 1 for key in _DECIDE_DRAWS)
    shapes = ({s.value.shape for s in start.sides} for start in unlike)
    # Batches of another length draw other numbers from the same state.
    if draw and alike and not (data and (data[1] < draw[1] or any(len(s) > 1 for s in shapes))):
        yield _Loss(
            "the random state",
            f"{draw[0]} draws other numbers at step {draw[1]}",
            "restore each generator's state, after everything that draws from it while setting up",
            Culprit(phase="state", tensor=draw[0], step=draw[1]),
        )


def _in_optimizers(recordings: Recordings, resumed: int) -> Iterator[_Loss]:
    seen, told_rate = set(), False
    for number, steps in enumerate(zip(*(r.steps for r in recordings), strict=False)):
        at, own, original = first_step(recordings) + number, steps[resumed], steps[1 - resumed]
        if own.optimizer != original.optimizer:
            return
        culprit = Culprit(phase="update", step=at)
        if own.groups not in seen and own.groups and original.groups:
            seen.add(own.groups)
            whole = len({recording.rank.world_size for recording in recordings}) == 1
            if evidence := _other_state(dict(original.state), dict(own.state), by_norm=whole):
                advice = "save optimizer.state_dict(), and load it after the optimizer is made"
                yield _Loss("the optimizer's state", f"at step {at} {evidence}", advice, culprit)
        rates = [change for change in changed_settings(recordings, number) if change[:3] == "lr "]
        if rates and not told_rate:
            told_rate = True
            advice = (
                "save scheduler.state_dict(), and load it and the optimizer's once both are made"
            )
            yield _Loss("the schedule", f"at step {at} {rates[0]}", advice, culprit)


def _other_state(original: dict[str, float], own: dict[str, float], *, by_norm: bool) -> str | None:
    for key, size in original.items():
        now = own.get(key, 0.0)
        if size and not now:
            return f"the optimizer's {key} is missing or zero"
        if key == "step" and now != size:
            return f"the optimizer has counted {count(int(now), 'step')} instead of {size:g}"
        if by_norm and not math.isclose(now, size, rel_tol=_SAME_NORM):
            return f"the norm of the optimizer's {key} is {now:.3g} instead of {size:.3g}"
    return None
