"""What a search concludes: the smallest failure in words, or all that was tried."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from closecall.fuzzing.narrowing import Failure
from closecall.fuzzing.search import Search
from closecall.fuzzing.trials import Status
from closecall.fuzzing.variations import SIZES, Variation, applied, in_words
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Table, Verdict, worst_verdict
from closecall.types.wording import count, dtype_name, some

_SEVERAL = "several at once"
# Of each kind of remark, this many are spelled out.
_REMARKS_SHOWN = 3
_MORE_TIME = "raise budget=, or give a smaller example"


def conclude(search: Search) -> Finding:
    return _failed(search, search.failure) if search.failure else _passed(search)


def _failed(search: Search, failure: Failure) -> Finding:
    finding = failure.outcome.finding
    assert finding is not None
    when = f"It fails when {failure.words}." if failure.variation else "The example itself fails."
    with applied(search.example, failure.variation) as varied:
        rows = tuple(
            (name, dtype_name(t.dtype), str(list(t.shape)), str(list(t.stride())))
            for name, t in varied.inputs.items()
        )
    columns = "input", "dtype", "shape", "strides"
    inputs = Table(title="The smallest inputs found that fail", columns=columns, rows=rows)
    return dataclasses.replace(
        finding,
        summary=f"{when} {finding.summary}",
        tables=(*[inputs] * bool(failure.variation and rows), *finding.tables),
    )


def _passed(search: Search) -> Finding:
    first = search.outcomes[()].finding
    if first is None:
        gap = Gap("the example itself gave no answer in time", _MORE_TIME)
        return Finding(verdict=Verdict.ROUNDING, summary="", coverage=Coverage(gaps=(gap,)))
    outcomes = {variation: outcome for variation, outcome in search.outcomes.items() if variation}
    tally: dict[str, Counter[Status]] = {}
    for variation, outcome in outcomes.items():
        tally.setdefault(_aspect(variation), Counter())[outcome.status] += 1
    passed = [o.finding for o in outcomes.values() if o.status is Status.PASSED and o.finding]
    statuses = [status for status in Status if status is not Status.FAILED]
    tried = Table(
        title="Variations",
        columns=("of", *statuses),
        rows=tuple((aspect, *(seen[s] for s in statuses)) for aspect, seen in tally.items()),
    )
    unfinished = sum(seen[Status.UNFINISHED] for seen in tally.values())
    coverage = Coverage(
        scope=(
            *(f"The budget did not reach {unfinished:,} more.",) * bool(unfinished),
            *dict.fromkeys(line for finding in passed for line in finding.coverage.scope),
        ),
        skipped=tuple(_skipped(search)),
        gaps=tuple(_gaps(tally, len(passed))),
    )
    finding = dataclasses.replace(
        first, notes=(*first.notes, *_remarks(search, Status.PASSED)), tables=(tried,)
    )
    if first.passed:
        verdicts = (f.verdict if f.verdict.safe else Verdict.ROUNDING for f in passed)
        finding = dataclasses.replace(
            finding,
            verdict=worst_verdict((first.verdict, *verdicts)),
            summary=f"No fault in the example, nor in {count(len(passed), 'variation')} of it.",
        )
    return finding.covering(coverage)


def _aspect(variation: Variation) -> str:
    """A long size comes with shorter ones in the other dimensions."""
    aspects = {change.aspect for change in variation}
    return aspects.pop() if len(variation) == 1 or aspects == {SIZES} else _SEVERAL


def _gaps(tally: dict[str, Counter[Status]], passed: int) -> Iterator[Gap]:
    for aspect, seen in tally.items():
        unjudged = seen[Status.UNFINISHED] + seen[Status.UNDECIDED]
        if aspect != _SEVERAL and unjudged > seen[Status.PASSED] + seen[Status.REFUSED]:
            late = seen[Status.UNFINISHED] >= seen[Status.UNDECIDED]
            why = "the budget ended first" if late else "their verdicts were inconclusive"
            what = f"{unjudged} of {seen.total()} variations of {aspect}: {why}"
            yield Gap(what, _MORE_TIME if late else "run compare on one of them to see why")
    if not passed and not any(seen[Status.UNFINISHED] for seen in tally.values()):
        yield Gap("no variation of the example could be judged", "give it tensors as arguments")


def _skipped(search: Search) -> Iterator[str]:
    survey, example = search.runner.survey, search.example
    yield from _remarks(search, Status.REFUSED)
    yield from _remarks(search, Status.UNDECIDED)
    free = {tuple(slot) for dimension in survey.dimensions for slot in dimension.slots}
    fixed = [
        f"size {axis} of {name}"
        for name, tensor in example.inputs.items()
        for axis, length in enumerate(tensor.shape)
        if length > 1 and (name, axis) not in free
    ]
    if fixed:
        yield f"{some(fixed)}, which the reference does not let change"
    if survey.has_constant_weights and not survey.can_move_weights:
        yield "weights at ones or zeros, which the two sides hold in other shapes"


def _remarks(search: Search, status: Status) -> Iterator[str]:
    """One line for each reason, with the first variation that it was given for."""
    by_reason: dict[str, list[Variation]] = {}
    for variation, outcome in search.outcomes.items():
        if variation and outcome.status is status and outcome.reason:
            by_reason.setdefault(outcome.reason.splitlines()[0].rstrip(": ."), []).append(variation)
    for reason, (first, *others) in list(by_reason.items())[:_REMARKS_SHOWN]:
        more = f" (and in {count(len(others), 'more variation')})" * bool(others)
        yield f"when {in_words(first, search.example)}{more}: {reason}"
    if rest := sum(map(len, list(by_reason.values())[_REMARKS_SHOWN:])):
        yield f"{count(rest, 'more variation')} that {'was' if rest == 1 else 'were'} {status} so"
