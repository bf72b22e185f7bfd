"""From the checks after each stage to the one stage that broke the model."""

import dataclasses
from dataclasses import dataclass, field

from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, Table, Verdict, rank
from closecall.types.wording import count, some

_SUMMARIES = {
    Verdict.IDENTICAL: "The model comes through every stage bit for bit.",
    Verdict.ROUNDING: "The model comes through every stage, with rounding from stage {!r} on.",
    Verdict.INCONCLUSIVE: "The evidence cannot tell whether stage {!r} keeps the model.",
    Verdict.IMPRECISE: "Stage {!r} costs the model far more digits than its dtype explains.",
    Verdict.DIFFERENT: "Stage {!r} breaks the model.",
}


@dataclass(frozen=True)
class Check:
    """One thing that a stage returned, against the original. None is what could not be compared."""

    state: Finding | None = None
    behaviour: Finding | None = None
    # Whether the state's verdict holds even if the behaviour's is better.
    state_decides: bool = False
    # What is left uncovered because it was not run, if no later stage makes up for that.
    unrun: Coverage = field(default_factory=Coverage)

    @property
    def finding(self) -> Finding | None:
        state, behaviour = self.state, self.behaviour
        if state is None or behaviour is None:
            return state or behaviour
        if self.state_decides and state.verdict.severity > behaviour.verdict.severity:
            return state
        in_state = (
            behaviour.culprit and behaviour.culprit.phase == "state" and behaviour.culprit.tensor
        )
        if in_state and behaviour.verdict is state.verdict is Verdict.DIFFERENT:
            return dataclasses.replace(
                state,
                worst=behaviour.worst or state.worst,
                prediction=behaviour.prediction,
                coverage=behaviour.coverage,
            )
        return behaviour

    @property
    def rewritten(self) -> bool:
        """Its tensors are not the original's, and yet it behaves as the original does."""
        finding = self.finding
        return bool(self.state and finding and finding.passed and not self.state.verdict.safe)


@dataclass(frozen=True)
class Outcome:
    name: str
    # What the stage returned, in a word.
    product: str
    check: Check = Check()
    # The stage's input afterwards, if that is worse than it was.
    input_after: Finding | None = None
    error: str | None = None


def conclude(outcomes: list[Outcome], skipped: list[str], notes: list[str]) -> Finding:
    index, finding, in_place = _deciding(outcomes)
    outcome, notes = outcomes[index], [*finding.notes, *notes]
    summary = _SUMMARIES[finding.verdict].format(outcome.name)
    if in_place:
        summary = f"Stage {outcome.name!r} changes the model that it is given, in place."
    culprit = None
    if finding.verdict is not Verdict.IDENTICAL:
        culprit = dataclasses.replace(finding.culprit or Culprit(), stage=outcome.name)
    if finding.passed:
        notes += outcomes[-1].check.behaviour.notes if outcomes[-1].check.behaviour else ()
    elif earlier := [i for i, found, _ in _judged(outcomes) if i < index and _is_fault(found)]:
        notes.append(f"before that, stage {outcomes[earlier[0]].name!r} already loses digits")
    elif not in_place and (unchecked := _unchecked_before(outcomes, index)):
        notes.append(
            f"the result of {some(unchecked)} could not be checked, and may hold the fault"
        )
    notes += [o.error for o in outcomes if o.error]
    limits = [f.detection_limit for o in outcomes if (f := o.check.finding) and f.detection_limit]
    rounding = finding.verdict is Verdict.ROUNDING
    return dataclasses.replace(
        finding,
        summary=summary,
        culprit=culprit,
        detection_limit=max(limits, default=finding.detection_limit) if rounding else None,
        coverage=_coverage(outcomes, finding),
        notes=tuple(dict.fromkeys(notes)),
        advice=("let that stage work on a copy",) if in_place else finding.advice,
        tables=(_table(outcomes, skipped), *finding.tables),
    )


def is_broken(outcomes: list[Outcome]) -> bool:
    return bool(outcomes) and _is_fault(_deciding(outcomes)[1])


def keeps_the_maths(outcomes: list[Outcome]) -> bool:
    return not is_broken(outcomes) or _deciding(outcomes)[1].verdict is Verdict.IMPRECISE


def _is_fault(finding: Finding) -> bool:
    return not finding.passed and finding.verdict is not Verdict.INCONCLUSIVE


def _deciding(outcomes: list[Outcome]) -> tuple[int, Finding, bool]:
    """The first of the worst: a stage that loses digits must not hide a later one's bug."""
    return max(_judged(outcomes), key=lambda item: rank(item[1]))


def _judged(outcomes: list[Outcome]) -> list[tuple[int, Finding, bool]]:
    """Stages with their findings, and whether each is about the stage's input."""
    found: list[tuple[int, Finding, bool]] = []
    for index, outcome in enumerate(outcomes):
        own = outcome.check.finding
        if own and (own.passed or not _restored_later(outcomes, index)):
            found.append((index, own, False))
        if outcome.input_after and not outcome.input_after.passed:
            found.append((index, outcome.input_after, True))
    last = outcomes[-1]
    if last.check.finding is None:
        unchecked = Finding(
            verdict=Verdict.INCONCLUSIVE,
            summary="",
            cause=f"it returns {last.product}, which can neither be run nor read for tensors",
            advice=("end with a stage that returns a model, a dict of tensors or a file's path",),
        )
        found.append((len(outcomes) - 1, unchecked, False))
    return found


def _restored_later(outcomes: list[Outcome], index: int) -> bool:
    """A file or a dict may hold the weights in any form, if the next model made of it is sound."""
    if outcomes[index].check.behaviour is not None:
        return False
    later = [outcome.check for outcome in outcomes[index + 1 :] if outcome.check.finding]
    # Where nothing can be run, a sound state must do.
    runnable = [check for check in later if check.behaviour][:1] or later[-1:]
    return any(check.finding and check.finding.passed for check in runnable)


def _unchecked_before(outcomes: list[Outcome], index: int) -> list[str]:
    names: list[str] = []
    for outcome in outcomes[:index]:
        finding = outcome.check.finding
        names = [] if finding and finding.passed else [*names, outcome.name]
    return names


def _coverage(outcomes: list[Outcome], deciding: Finding) -> Coverage:
    stages = f"{count(len(outcomes), 'stage')} against the original"
    coverage = dataclasses.replace(
        deciding.coverage, checked=(stages, *deciding.coverage.checked[:1])
    )
    for outcome in outcomes:
        check = outcome.check
        if check.behaviour or (check.finding and outcome is outcomes[-1]):
            for found in filter(None, (check.behaviour, check.finding)):
                coverage |= dataclasses.replace(found.coverage, checked=())
        elif not (check.finding or outcome.error or outcome is outcomes[-1]):
            what = f"the result of stage {outcome.name!r}, which can be neither run nor read"
            coverage |= Coverage(skipped=(what,))
    if other := next((outcome for outcome in outcomes if outcome.check.rewritten), None):
        assert other.check.state is not None
        what = (
            f"the tensors after stage {other.name!r}, which are not the original's although the "
            f"results for these inputs agree: {other.check.state.cause}"
        )
        coverage |= Coverage(skipped=(what,))
    return coverage | outcomes[-1].check.unrun if outcomes[-1].check.finding else coverage


def _table(outcomes: list[Outcome], skipped: list[str]) -> Table:
    def word(finding: Finding | None) -> str:
        return finding.verdict if finding else "-"

    def remark(index: int, outcome: Outcome) -> str | None:
        finding = outcome.check.finding
        if outcome.error:
            return "raised"
        if outcome.input_after:
            return f"leaves its input {outcome.input_after.verdict}"
        if outcome.check.rewritten or (
            finding and not finding.passed and _restored_later(outcomes, index)
        ):
            return "stored in another form"
        return None

    rows = [
        (o.name, o.product, word(o.check.state), word(o.check.behaviour), remark(index, o))
        for index, o in enumerate(outcomes)
    ]
    return Table(
        title="Stages, each against the original",
        columns=("stage", "returns", "state", "behaviour", "remark"),
        rows=(*rows, *((name, "-", "-", "-", "not reached") for name in skipped)),
    )
