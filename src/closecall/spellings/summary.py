"""One finding for several sides."""

import dataclasses
import functools
import operator
from collections.abc import Iterator

from closecall.spellings.judging import Spelling
from closecall.spellings.ops import Definitions, side_by_side
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Table, TensorFinding, Verdict, rank
from closecall.types.trace import Kind
from closecall.types.wording import count, size, some

_SUMMARIES = {
    Verdict.INCONCLUSIVE: "The evidence cannot tell rounding from a bug in {}.",
    Verdict.IMPRECISE: "Same maths, but far more digits are lost in {}.",
    Verdict.DIFFERENT: "A different function is computed by {}.",
}


def worst_of(spellings: list[Spelling]) -> Spelling:
    return max(spellings[1:], key=lambda s: rank(s.finding))


def conclude(spellings: list[Spelling], definitions: Definitions) -> Finding:
    worst, groups = worst_of(spellings), _groups(spellings)
    finding = dataclasses.replace(worst.finding, coverage=_coverage(spellings, worst))
    names = tuple(tuple(spelling.name for spelling in group) for group in groups)
    if finding.verdict is Verdict.IDENTICAL:
        summary = f"All {len(spellings):,} sides agree in every compared bit."
        own = tuple(f"{s.name}: {note}" for s in spellings for note in s.finding.notes)
        return dataclasses.replace(finding, summary=summary, notes=own, groups=names)

    summary = f"Same maths; by their bits the sides fall into {count(len(groups), 'group')}."
    if not finding.verdict.safe:
        alike = (s.name for s in spellings if s.finding.verdict is finding.verdict)
        summary = _SUMMARIES[finding.verdict].format(some(alike))
    if finding.verdict is Verdict.INCONCLUSIVE and worst.finding.coverage.gaps:
        summary = worst.finding.summary
    focus = finding.worst
    errors = {spelling.name: _error(spelling, spellings, focus) for spelling in spellings}
    visible = {s.name: s.calls for s in spellings if s.calls is not None}
    ops, cited = side_by_side(visible, definitions)
    notes = (
        f"the lines above compare {worst.name} (the candidate) with {worst.against} "
        "(the reference)",
        *finding.notes,
        *_remarks(spellings, groups, errors),
        *([f"the table cites {cited.rpartition('site-packages')[2].lstrip('/')}"] if cited else []),
    )
    limits = [s.finding.detection_limit for s in spellings if s.finding.detection_limit is not None]
    return dataclasses.replace(
        finding,
        summary=summary,
        detection_limit=max(limits) if finding.verdict is Verdict.ROUNDING and limits else None,
        notes=notes,
        tables=(_sides(spellings, groups, errors, focus), *filter(None, [ops]), *finding.tables),
        groups=names,
    )


def _coverage(spellings: list[Spelling], worst: Spelling) -> Coverage:
    """That of every comparison. Each line starts with the candidates that it holds for."""
    own = {spelling.name: spelling.finding.coverage for spelling in spellings[1:]}

    def named(line: str | Gap) -> str:
        return some(name for name, c in own.items() if line in (*c.scope, *c.skipped, *c.gaps))

    merged = functools.reduce(operator.or_, own.values())
    return Coverage(
        checked=worst.finding.coverage.checked,
        scope=tuple(f"{named(sentence)}: {sentence}" for sentence in merged.scope),
        skipped=tuple(f"{named(what)}: {what}" for what in merged.skipped),
        gaps=tuple(Gap(f"{named(gap)}: {gap.what}", gap.advice) for gap in merged.gaps),
    )


def _groups(spellings: list[Spelling]) -> list[list[Spelling]]:
    groups: list[list[Spelling]] = []
    for spelling in spellings:
        home = next((group for group in groups if all(map(spelling.agrees_with, group))), None)
        if home is None:
            groups.append([spelling])
        else:
            home.append(spelling)
    return groups


def _error(
    spelling: Spelling, spellings: list[Spelling], focus: TensorFinding | None
) -> float | None:
    """The side's error against exact arithmetic, in the tensor that shows the verdict best."""
    if focus is None or not spelling.measurable:
        return None
    key = focus.kind, focus.name
    if spelling.finding.verdict is Verdict.IDENTICAL:
        return focus.reference_error if key in spelling.bits else None
    tensors = spelling.finding.tensors
    return next((t.candidate_error for t in tensors if (t.kind, t.name) == key), None)


def _sides(
    spellings: list[Spelling],
    groups: list[list[Spelling]],
    errors: dict[str, float | None],
    focus: TensorFinding | None,
) -> Table:
    rows = tuple(
        (
            spelling.name,
            number,
            "reference" if spelling is spellings[0] else spelling.finding.verdict.value,
            errors[spelling.name],
            _differs_at(spelling.finding),
        )
        for number, group in enumerate(groups, 1)
        for spelling in group
    )
    title = "Sides; those of one group agree bit for bit"
    if focus:
        what = f"the gradient of {focus.name}" if focus.kind == Kind.GRADIENT else focus.name
        title += f". Errors are against exact, in {what}"
    return Table(
        title=title, columns=("side", "group", "verdict", "error", "differs at"), rows=rows
    )


def _differs_at(finding: Finding) -> str | None:
    if (culprit := finding.culprit) is None:
        return None
    place = ", ".join(filter(None, (culprit.tensor or culprit.module, culprit.op)))
    return f"{place} ({culprit.phase})".strip() if culprit.phase else place


def _remarks(
    spellings: list[Spelling], groups: list[list[Spelling]], errors: dict[str, float | None]
) -> Iterator[str]:
    reference, *others = spellings
    if len(others) > 1 and groups[1:] == [others] and not others[0].finding.verdict.safe:
        yield f"all sides but {reference.name} agree with each other, so it may be the one at fault"
    known = {
        s.name: e for s in spellings if s.finding.verdict.safe and (e := errors[s.name]) is not None
    }
    if len(set(known.values())) > 1:
        least = min(known.values())
        nearest = some(name for name, error in known.items() if error == least)
        yield f"nearest to exact on these inputs: {nearest} ({size(least)})"
    if wide := [s.name for s in spellings if not s.measurable and s.calls is not None]:
        yield f"a float64 shadow cannot measure the error of {some(wide)}, in float64"
    if hidden := [s.name for s in spellings if s.calls is None]:
        yield f"the ops that really run cannot be listed for {some(hidden)}"
    with_gradients = [s for s in spellings if any(kind == Kind.GRADIENT for kind, _ in s.bits)]
    if with_gradients and (rest := [s.name for s in spellings if s not in with_gradients]):
        yield f"grouped without gradients: {some(rest)}"
