"""Findings about how the runs were set up, which come before anything about their maths."""

import dataclasses
import math

from closecall.align.names import unwrapped
from closecall.judge.location.culprits import tensor_culprit
from closecall.recordings.judging import values
from closecall.recordings.judging.optimizers import changed_settings, first_step
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recording, Recordings, Role
from closecall.types.finding import Culprit, Finding, Phase, TensorFinding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind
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
    return sorted(unlike, key=lambda s: (s.step, roles.index(s.sides[0].role)))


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
    reference, candidate = first.sides
    summary, advice = _WORDS[reference.role]
    place = recordings[CANDIDATE].nodes[candidate.node].place
    culprit = Culprit(phase="state", tensor=reference.name, rank=place.rank)
    if reference.role is Role.WEIGHT:
        culprit = dataclasses.replace(tensor_culprit(unwrapped(reference.name)), rank=place.rank)
    elif reference.role is not Role.INPUT:
        culprit = dataclasses.replace(
            culprit, module=place.module, function=place.function, source=place.source
        )
    names = list(
        dict.fromkeys(
            start.sides[REFERENCE].name for start in unlike if start.sides[0].role is reference.role
        )
    )
    others = f"; {count(len(names), 'tensor')} differ: {some(names)}" if len(names) > 1 else ""
    # Devices and versions draw their masks otherwise, and that is no fault.
    masks = reference.role is Role.DRAW and reference.name.startswith(_DROPOUT)
    resized = reference.role is Role.DRAW and reference.value.shape != candidate.value.shape
    verdict = Verdict.INCONCLUSIVE if masks or resized else Verdict.DIFFERENT
    skipped = {recording.first_step for recording in recordings}
    is_state = reference.role in (Role.WEIGHT, Role.CONSTANT)
    if is_state and len(skipped) == 1 and (step := skipped.pop()):
        verdict = Verdict.INCONCLUSIVE
        summary = f"The runs had parted before step {step}, by rounding or by a fault."
        advice = "skip fewer steps, or resume both runs from one checkpoint"
    return Finding(
        verdict=verdict,
        summary=summary,
        culprit=culprit,
        cause=f"{reference.name} {_how_it_differs(first)}{others}",
        advice=(advice,),
        tensors=tuple(
            TensorFinding(
                name=start.sides[REFERENCE].name,
                kind="state",
                verdict=verdict,
                shape=start.sides[CANDIDATE].value.shape,
                dtype=start.sides[CANDIDATE].value.dtype,
                detail=_how_it_differs(start),
            )
            for start in unlike
        ),
    )


def _how_it_differs(start: Start) -> str:
    reference, candidate = (source.value for source in start.sides)
    if start.rearranged:
        return "has the same values in other places"
    if reference.shape != candidate.shape:
        return f"has other values, and {values.unlike_shapes(reference, candidate)}"
    if "float" not in reference.dtype or not math.isfinite(start.gap):
        return "has other values"
    return f"differs by {size(start.gap)} of its size"


def if_out_of_step(finding: Finding, recordings: Recordings) -> Finding:
    """With two optimizers for one, or updates by hand, a step is not the same stretch of work."""
    counts = [sum(bool(step.optimizer) for step in r.steps) for r in recordings]
    if finding.verdict is not Verdict.DIFFERENT or len(set(counts)) == 1 or max(counts) < 2:
        return finding
    if len(set(map(_first_step, recordings))) == 1 or changed_settings(recordings, 0):
        return finding
    # Inputs, weights and the first outputs come before any step has ended.
    in_outputs = finding.worst is None or finding.worst.kind == Kind.OUTPUT
    at_once = finding.culprit and (finding.culprit.step or 0) <= first_step(recordings)
    passes = {list(recording.losses.values()).count(0) for recording in recordings} - {0}
    if in_outputs and at_once and len(passes) < 2:
        return finding
    steps = count(counts[REFERENCE], "optimizer step")
    return Finding(
        verdict=Verdict.INCONCLUSIVE,
        summary="The results differ, but the steps of the two recordings may not line up.",
        cause=f"there are {steps} in the reference and {counts[CANDIDATE]} in the candidate",
        advice=("record as many steps in both runs, or only one",),
        tensors=finding.tensors,
    )


def _first_step(recording: Recording) -> tuple[bool, int]:
    """Whether an optimizer ends it, and how many elements it changes."""
    changed = (o for o in recording.outcomes if o.kind is Kind.AFTER and not (o.step or o.rank))
    return bool(recording.steps[0].optimizer), sum(math.prod(o.value.shape) for o in changed)


def compiler_fault(recordings: Recordings) -> Finding | None:
    """If both sides have one, it may be the same, which their files cannot show."""
    faults = [(role, r.compiler_fault) for role, r in zip(ROLES, recordings, strict=True)]
    found = [(role, fault) for role, fault in faults if fault]
    if len(found) != 1:
        return None
    ((role, fault),) = found
    phase: Phase = "backward" if fault.in_backward else "forward"
    step = first_step(recordings) + fault.step
    return Finding(
        verdict=fault.verdict,
        summary=f"The {role}'s compiled code disagrees with its source program.",
        culprit=Culprit(phase=phase, function=fault.function, stage="torch.compile", step=step),
        cause="the recorded programs agree, but what torch.compile made of one does not",
        advice=("run closecall.compare on the model and its compiled form, to find the op",),
        in_runtime=True,
    )
