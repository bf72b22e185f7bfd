"""Where the judge's finding is not yet the answer, because of what the files hold or lack."""

import dataclasses
import math

from closecall.align.results import Pairing
from closecall.judge import summary
from closecall.recordings.judging.results import Results
from closecall.recordings.judging.updates import changed_settings
from closecall.recordings.records import Recording, Recordings
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import ROLES
from closecall.types.trace import Kind
from closecall.types.wording import count, some


def if_bits_agree(finding: Finding, results: Results) -> Finding:
    """Equal bits are `identical`, but a few numbers can be equal by luck."""
    other_maths = finding.verdict is Verdict.DIFFERENT
    if not all(row.same_bits for row in results.rows.values()) or (other_maths and results.are_few):
        return finding
    same = summary.identical(Pairing([], list(results.rows)), results.traces)
    if not (other_maths and (culprit := finding.culprit)):
        return same
    place = culprit.module or culprit.function or culprit.op
    note = f"other maths in {place} changes no bit" + f": {finding.cause}" * bool(finding.cause)
    return dataclasses.replace(same, notes=(note, *same.notes))


def if_incomplete(finding: Finding, recordings: Recordings, results: Results) -> Finding:
    """What was compared agrees, but the files do not hold all that the question is about."""
    compiled = [role for role, r in zip(ROLES, recordings, strict=True) if r.uncompiled]
    alone = [
        f"only the {role} has {some(dict.fromkeys(names))}"
        for role, names in zip(ROLES, results.unshared, strict=True)
        if names
    ]
    if alone or not results.rows:
        return _undecided(
            finding,
            "The two recordings do not hold the same results.",
            "; ".join(alone) or "they have none in common",
            "keep the same names, over as many steps, in both runs",
        )
    if compiled:
        return _undecided(
            finding,
            "The programs agree, but compiled code cannot be recorded.",
            f"in the {' and the '.join(compiled)}, torch.compile was set aside while recording",
            "record without torch.compile, and check the compiler with closecall.compare",
        )
    if finding.verdict is Verdict.ROUNDING and any(r.other_threads for r in recordings):
        return _undecided(
            finding,
            "The results are close, but part of the run was not recorded.",
            "the recording sees only its own thread",
            "run the model on the thread that records",
        )
    return finding


def if_out_of_step(finding: Finding, recordings: Recordings) -> Finding:
    """With two optimizers for one, or updates by hand, a step is not the same stretch of work."""
    theirs, ours = (sum(bool(step.optimizer) for step in r.steps) for r in recordings)
    culprit = finding.culprit
    if len(set(map(_first_step, recordings))) == 1:
        return finding
    if theirs == ours or max(theirs, ours) < 2 or finding.verdict is not Verdict.DIFFERENT:
        return finding
    # Inputs, weights and the first outputs come before any step has ended.
    in_outputs = finding.worst is None or finding.worst.kind == Kind.OUTPUT
    if (in_outputs and culprit and not culprit.step) or changed_settings(recordings, 0):
        return finding
    return _undecided(
        finding,
        "The results differ, but the steps of the two recordings may not line up.",
        f"there are {count(theirs, 'optimizer step')} in the reference and {ours} in the candidate",
        "record as many steps in both runs, or only one",
    )


def _first_step(recording: Recording) -> tuple[bool, int]:
    """Whether an optimizer ends it, and how many elements it changes."""
    changed = (o for o in recording.outcomes if o.kind is Kind.AFTER and not (o.step or o.rank))
    return bool(recording.steps[0].optimizer), sum(math.prod(o.value.shape) for o in changed)


def _undecided(finding: Finding, headline: str, cause: str, advice: str) -> Finding:
    notes = (f"what was compared is {finding.verdict}", *finding.notes) if finding.tensors else ()
    return Finding(
        verdict=Verdict.INCONCLUSIVE,
        summary=headline,
        cause=cause,
        notes=notes,
        advice=(advice,),
        tensors=finding.tensors,
    )
