"""Findings about how the runs were set up, which come before anything about their maths."""

import dataclasses
import math

from closecall.align.names import unwrapped
from closecall.judge.location.culprits import tensor_culprit
from closecall.recordings.judging import values
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recording, Recordings, Role, step_of
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.wording import count, size, some

_WORDS = {
    Role.INPUT: (
        "The two runs had different inputs, so their maths was not compared.",
        "save the inputs once and load them in both runs; a seed draws otherwise on another device",
    ),
    Role.WEIGHT: (
        "The two runs started from different weights.",
        "load one checkpoint in both runs; `closecall diff` on checkpoints says what happened",
    ),
    Role.DRAW: (
        "The two runs drew different random numbers, so their maths was not compared.",
        "call eval() to switch dropout off, or draw the numbers once and load them in both runs",
    ),
    Role.CONSTANT: (
        "The two runs read different values from a tensor that they did not make.",
        "give both runs the same tensor",
    ),
}
_DROPOUT = ("aten.bernoulli", "aten.native_dropout")


def unlike_starts(recordings: Recordings, starts: list[Start]) -> list[Start]:
    """Those that differ and reach a result, with the ones that a user would look at first."""
    reached = [_reached(recording, starts, side) for side, recording in enumerate(recordings)]
    unlike = [
        start
        for start in starts
        if start.differs
        and any(source.node in own for source, own in zip(start.sides, reached, strict=True))
    ]
    roles = list(_WORDS)
    return sorted(unlike, key=lambda s: (step_at(recordings, s), roles.index(s.sides[0].role)))


def step_at(recordings: Recordings, start: Start) -> int:
    return step_of(recordings[REFERENCE].steps, start.sides[REFERENCE].node)


def _reached(recording: Recording, starts: list[Start], side: int) -> set[int]:
    """What an input was made from is of no account: the data sets may differ beyond the batch."""
    given = {start.sides[side].node for start in starts}
    found = {outcome.node for outcome in recording.outcomes}
    for index in reversed(range(len(recording.nodes))):
        if index in found and index not in given:
            found.update(recording.nodes[index].parents)
    return found


def different_start(recordings: Recordings, unlike: list[Start]) -> Finding:
    first = unlike[0]
    theirs, ours = first.sides
    summary, advice = _WORDS[theirs.role]
    place = recordings[CANDIDATE].nodes[ours.node].place
    culprit = Culprit(phase="state", tensor=theirs.name, rank=place.rank)
    if theirs.role is Role.WEIGHT:
        culprit = dataclasses.replace(tensor_culprit(unwrapped(theirs.name)), rank=place.rank)
    elif theirs.role is not Role.INPUT:
        culprit = dataclasses.replace(
            culprit, module=place.module, function=place.function, source=place.source
        )
    names = list(
        dict.fromkeys(
            start.sides[REFERENCE].name for start in unlike if start.sides[0].role is theirs.role
        )
    )
    others = f"; {count(len(names), 'tensor')} differ: {some(names)}" if len(names) > 1 else ""
    # Devices and versions draw their masks otherwise, and that is no fault.
    masks = theirs.role is Role.DRAW and theirs.name.startswith(_DROPOUT)
    verdict = Verdict.INCONCLUSIVE if masks else Verdict.DIFFERENT
    return Finding(
        verdict=verdict,
        summary=summary,
        culprit=culprit,
        cause=f"{theirs.name} {_story(first)}{others}",
        advice=(advice,),
        tensors=tuple(
            TensorFinding(
                name=start.sides[REFERENCE].name,
                kind="state",
                verdict=verdict,
                shape=start.sides[CANDIDATE].value.shape,
                dtype=start.sides[CANDIDATE].value.dtype,
                detail=_story(start),
            )
            for start in unlike
        ),
    )


def _story(start: Start) -> str:
    theirs, ours = (source.value for source in start.sides)
    if theirs.shape != ours.shape and start.gap == math.inf:
        return f"has {values.unlike_shapes(theirs, ours)}"
    if "float" not in theirs.dtype or not math.isfinite(start.gap) or theirs.shape != ours.shape:
        return "has other values"
    return f"differs by {size(start.gap)} of its size"
