"""The findings of a repeatability study."""

import dataclasses
from collections.abc import Iterator

from closecall.judge.location.culprits import tensor_culprit
from closecall.repeatability.sources import Reason, Source
from closecall.repeatability.tally import Tally
from closecall.types.coverage import Coverage
from closecall.types.finding import Culprit, Finding, Phase, Table, TensorFinding, Verdict
from closecall.types.graph import Origin
from closecall.types.trace import Kind, Trace
from closecall.types.wording import count, dtype_name, some

# A race early in backward reaches every gradient. The JSON report lists them all.
_ROWS = 5

_SUMMARIES = {
    Verdict.ROUNDING: "It does not repeat itself, but varies only by rounding",
    Verdict.INCONCLUSIVE: "It does not repeat itself, and that may or may not be rounding",
    Verdict.IMPRECISE: "It varies by far more than its dtype's rounding",
    Verdict.DIFFERENT: "It does not repeat itself, and rounding is not the reason",
}
_ADVICE = {
    Reason.KERNEL: "look there for duplicate indices, unwritten memory or a generator of its own",
    Reason.GENERATOR: "seed that generator, or draw from the global one",
    Reason.OUTSIDE: "reset that state before each call, or seed the generator",
    Reason.BRANCH: "look for state left from an earlier call, or an unseeded generator",
    Reason.UNWRITTEN: "write every element, or allocate with zeros",
}
_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.GRADIENT: "backward",
    Kind.AFTER: "state",
}


def repeatable(tally: Tally, observed: Trace | None) -> Finding:
    finding = _finding(tally, Verdict.IDENTICAL, f"All {tally.runs:,} runs gave the same bits.")
    return dataclasses.replace(finding, notes=(*finding.notes, *_remarks(tally, observed)))


def varying(
    tally: Tally, judged: Finding, source: Source | None, observed: Trace | None
) -> Finding:
    verdict = max(judged.verdict, Verdict.ROUNDING, key=lambda verdict: verdict.severity)
    if not verdict.safe and source and source.reason in (Reason.GENERATOR, Reason.OUTSIDE):
        # Whatever its size, what comes from there is no rounding error.
        verdict = Verdict.DIFFERENT
    outcomes = f"{count(len(tally.outcomes), 'distinct result')} in {tally.runs:,} runs"
    finding = _finding(tally, verdict, f"{_SUMMARIES[verdict]}: {outcomes}.", source, judged)
    cause, notes = finding.cause, list(finding.notes)
    if source is None and tally.settles:
        cause = "only the first run differs, as after a cache is filled or a kernel is tuned"
    elif source is None:
        notes.append(_unlocated(observed))
    elif verdict.safe:
        cause = f"{cause}; in exact arithmetic the runs agree, so only the order of work varies"
    if not judged.tensors:
        notes += judged.notes
    return dataclasses.replace(
        finding,
        culprit=finding.culprit or judged.culprit,
        cause=cause,
        detection_limit=judged.detection_limit,
        notes=tuple(notes),
    )


def unwritten(tally: Tally, source: Source) -> Finding:
    finding = _finding(tally, Verdict.DIFFERENT, "It reads memory that nothing wrote.", source)
    if tally.varies:
        return finding
    note = "the runs agree by luck: with new memory set to NaN, the results hold NaN"
    return dataclasses.replace(finding, notes=(note, *finding.notes))


def leaky(tally: Tally, pair: Tally, source: Source | None) -> Finding:
    summary = "It repeats itself from the same state, but each call changes the next one's result."
    finding = _finding(pair, Verdict.DIFFERENT, summary, source)
    cause = "a call leaves state in the modules, and the next call reads it"
    if source and source.reason is Reason.GENERATOR:
        cause = source.cause
    elif finding.culprit and finding.culprit.phase == "state":
        cause = f"a call changes {finding.culprit.tensor}, and the next call reads it"
    elif source:
        cause += f", or a generator of their own ({source.cause.partition(': a Python')[0]})"
    return dataclasses.replace(
        finding,
        cause=cause,
        coverage=_coverage(tally, None),
        advice=("reset that state before each call; eval() stops the updates of most layers",),
    )


def follows_closely(tally: Tally, pair: Tally, judged: Finding) -> Finding:
    summary = "It repeats itself from the same state, and a following call differs by rounding."
    finding = _finding(pair, Verdict.ROUNDING, summary, judged=judged)
    return dataclasses.replace(
        finding, coverage=_coverage(tally, judged), detection_limit=judged.detection_limit
    )


def cannot_follow(tally: Tally, error: Exception) -> Finding:
    summary = "It repeats itself from the same state, but fails when called twice in a row."
    return dataclasses.replace(_finding(tally, Verdict.DIFFERENT, summary), cause=str(error))


def _finding(
    tally: Tally,
    verdict: Verdict,
    summary: str,
    source: Source | None = None,
    judged: Finding | None = None,
) -> Finding:
    return Finding(
        verdict=verdict,
        summary=summary,
        culprit=source.culprit if source else _first_result(tally),
        cause=source.cause if source else None,
        coverage=_coverage(tally, judged),
        notes=tuple(tally.first.notes),
        advice=(_ADVICE[source.reason],) if source and not verdict.safe else (),
        tensors=tuple(_tensors(tally, verdict, judged)),
        tables=(_table(tally),) if tally.spread else (),
    )


def _tensors(tally: Tally, verdict: Verdict, judged: Finding | None) -> Iterator[TensorFinding]:
    measured = {(tensor.kind, tensor.name): tensor for tensor in judged.tensors} if judged else {}
    for key, result in tally.first.results.items():
        varies = key in tally.spread
        own = measured.get(key) if varies else None
        yield TensorFinding(
            name=key.name,
            kind=key.kind.value,
            verdict=own.verdict if own else verdict if varies else Verdict.IDENTICAL,
            shape=tuple(result.real.shape),
            dtype=dtype_name(result.real.dtype),
            difference=tally.spread.get(key, 0.0),
            candidate_error=own.candidate_error if own else None,
            detail=count(tally.distinct(key), "distinct value") if varies else None,
        )


def _table(tally: Tally) -> Table:
    keys = sorted(tally.spread, key=lambda key: (key.kind is not Kind.OUTPUT, -tally.spread[key]))
    shown = f", {_ROWS} of {len(keys):,}" if len(keys) > _ROWS else ""
    return Table(
        title=f"Results that vary{shown}",
        columns=("tensor", "kind", "distinct", "spread"),
        rows=tuple(
            (k.name, k.kind.value, tally.distinct(k), tally.spread[k]) for k in keys[:_ROWS]
        ),
    )


def _first_result(tally: Tally) -> Culprit | None:
    key = min(tally.spread, key=lambda key: list(Kind).index(key.kind), default=None)
    return key and tensor_culprit(key.name, _PHASES[key.kind])


def _coverage(tally: Tally, judged: Finding | None) -> Coverage:
    kinds = [key.kind for key in tally.first.results]
    checked = (
        f"{count(kinds.count(Kind.OUTPUT), 'output')} and "
        f"{count(kinds.count(Kind.GRADIENT), 'gradient')} in {tally.runs:,} runs "
        "from the same inputs, state and seed",
    )
    return dataclasses.replace(judged.coverage if judged else Coverage(), checked=checked)


def _unlocated(observed: Trace | None) -> str:
    if observed is None:
        return "no op can be named, because the side raises when it is observed"
    if observed.compiled:
        return (
            "no op can be named: the source program repeats itself, and the compiled one does not"
        )
    return "no op can be named: the runs in which ops were observed did not vary"


def _remarks(tally: Tally, observed: Trace | None) -> Iterator[str]:
    nodes = observed.nodes if observed else []
    if drawn := dict.fromkeys(node.op for node in nodes if node.origin is Origin.RANDOM):
        yield f"it draws random numbers ({some(drawn)}), so each call must be seeded"
    if changed := [key.name for key in tally.first.results if key.kind is Kind.AFTER]:
        yield f"the call changes {some(changed)}; that was put back before each run"
