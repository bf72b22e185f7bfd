"""The order of a repeatability study: plain runs, a look inside, then the comparison's verdict."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Ask, Inquiry
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.first_run import FirstRunKept
from closecall.judge.gradients import require_some
from closecall.judge.single_side import accounted_alone
from closecall.repeatability import wording
from closecall.repeatability.sources import Reason, Source, first_to_vary, unwritten_memory
from closecall.repeatability.tally import Tally, repeat
from closecall.types.coverage import Coverage, Gap
from closecall.types.errors import SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.precision import precision_of
from closecall.types.trace import Kind, RunRequest, Side, Trace, Watch


class Repeatability(NamedTuple):
    finding: Finding
    tally: Tally
    # Whether a backend switch could help. None fixes a generator, a leak or a bad read.
    try_switches: bool = False


def judge_runs(
    side: Side, runs: int, backward: bool | None, *, may_train: bool
) -> Inquiry[Repeatability]:
    """`may_train`: the side could be a training step, which is meant to move on with each call."""
    request = RunRequest(backward=backward is not False)
    tally = yield from repeat(side, request, runs, "run")
    require_some(backward, tally.first)
    observed = yield from _observe(side, request)
    if observed and (source := unwritten_memory((tally.first, tally.farthest()), observed)):
        return Repeatability(wording.unwritten(tally, source), tally)

    finding, try_switches = wording.repeatable(tally, observed), False
    if tally.varies:
        judged = yield from _compare(side, tally.first, tally.farthest(), backward)
        if judged.verdict is Verdict.INCONCLUSIVE and _exceeds_own_error(judged, tally, observed):
            judged = dataclasses.replace(judged, verdict=Verdict.DIFFERENT)
        source = yield from _locate(side, request, tally, observed, judged.verdict)
        finding = wording.varying(tally, judged, source, observed)
        try_switches = judged.verdict.safe or source is None or source.reason is Reason.KERNEL
    if may_train and _trains(tally.first):
        skipped = "a following call: this one updates parameters, as a training step does"
        finding = finding.covering(Coverage(skipped=(skipped,)))
    elif finding.verdict.safe and (
        later := (yield from _next_call(side, request, tally, backward))
    ):
        finding, try_switches = later, False
    finding = finding.covering(Coverage(gaps=(*tally.gaps, *_unobserved(observed))))
    return Repeatability(accounted_alone(finding, side, tally.first, backward), tally, try_switches)


def _unobserved(observed: Trace | None) -> Iterator[Gap]:
    if observed is None:
        what = "the side raises when it is observed, so unwritten memory was not looked for"
        yield Gap(what, "test a part of the program that can be observed")


def _trains(trace: Trace) -> bool:
    changed = {key.name for key in trace.results if key.kind is Kind.AFTER}
    return not trace.backward and not changed.isdisjoint(trace.state.parameters)


def _observe(side: Side, request: RunRequest) -> Inquiry[Trace | None]:
    try:
        return (
            yield Ask(
                side, dataclasses.replace(request, watch=Watch.EXACT), "the side (float64 shadow)"
            )
        )
    except SideError:
        return None


def _compare(side: Side, first: Trace, second: Trace, backward: bool | None) -> Inquiry[Finding]:
    """Two runs of one side are judged just as two sides are."""
    try:
        runs = FirstRunKept(side, first), FirstRunKept(side, second)
        return (yield from judge_pair(runs, Options(backward=backward)))
    except SideError as error:
        return Finding(verdict=Verdict.INCONCLUSIVE, summary="", notes=(str(error),))


def _exceeds_own_error(judged: Finding, tally: Tally, observed: Trace | None) -> bool:
    """A fault that comes and goes may be absent from the judge's reruns. Its size shows it."""
    # A race can tip a near-tie in any run, and so make a rare, large and harmless difference.
    if observed is None or (observed.decides and not tally.settles):
        return False
    for tensor in judged.tensors:
        errors = tensor.reference_error, tensor.candidate_error
        if errors[0] is not None and errors[1] is not None and not tensor.verdict.safe:
            usual = max(min(errors[0], errors[1]), precision_of(tensor.dtype).roundoff)
            if (tensor.difference or 0.0) > IMPRECISE * usual:
                return True
    return False


def _locate(
    side: Side, request: RunRequest, tally: Tally, observed: Trace | None, verdict: Verdict
) -> Inquiry[Source | None]:
    """A race need not show in every pair of runs, so it gets as many chances as it had before."""
    if observed is None:
        return None
    keys, fallback = list(tally.spread) or list(observed.results), None
    for _ in range(tally.runs):
        if (again := (yield from _observe(side, request))) is None:
            break
        if source := first_to_vary(observed, again, keys, exact=not verdict.safe):
            return source
        fallback = fallback or first_to_vary(observed, again, keys, exact=False)
    return fallback


def _next_call(
    side: Side, request: RunRequest, tally: Tally, backward: bool | None
) -> Inquiry[Finding | None]:
    """Every run started from the same state, but the user's next call starts from what is left."""
    first = tally.first
    following = dataclasses.replace(request, warm=True, carry=True)
    try:
        second = yield Ask(side, following, "the side (following call)")
    except SideError as error:
        return wording.cannot_follow(tally, error)
    pair = Tally(_returned(first))
    pair.add(_returned(second))
    if not pair.varies:
        return None
    judged = yield from _compare(side, first, _with_results(first, second), backward)
    if judged.verdict.safe:
        return None if tally.varies else wording.follows_closely(tally, pair, judged)
    traces = (yield from _observe(side, request)), (yield from _observe(side, following))
    source = None
    if traces[0] and traces[1]:
        source = first_to_vary(traces[0], traces[1], pair.spread, exact=True)
    return wording.leaky(tally, pair, source)


def _returned(trace: Trace) -> Trace:
    """Running statistics move on with every call, which is no fault until a result shows it."""
    results = {key: result for key, result in trace.results.items() if key.kind is not Kind.AFTER}
    return dataclasses.replace(trace, results=results)


def _with_results(first: Trace, second: Trace) -> Trace:
    after = {key: result for key, result in first.results.items() if key.kind is Kind.AFTER}
    return dataclasses.replace(
        first, results=_returned(second).results | after, labels=second.labels
    )
