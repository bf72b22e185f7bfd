"""A side that does not repeat itself. Its own scatter must never be mistaken for rounding noise."""

import dataclasses
import math

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Shadow, rounding_error
from closecall.judge.location.culprits import culprit_at
from closecall.judge.observed import Observed
from closecall.judge.tensor_findings import described
from closecall.measure import sizes
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict
from closecall.types.graph import Node
from closecall.types.precision import FLOAT64, precision_of
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.trace import Trace, Watch

# A racing sum moves a result by a few roundings; a deep model amplifies that up to 160 times.
_RACING = 200


def judge_repeats(evidence: Evidence) -> Inquiry[tuple[Evidence, Finding | None]]:
    """A note for a side that varies, and a finding if it varies by more than rounding."""
    for runs in evidence.sides:
        pairs = evidence.pairing.pairs
        suspect = [pair for pair in pairs if not evidence.repeats_when_observed(pair, runs.side)]
        # Compiled code differs from its source program without varying.
        if not suspect or runs.pinned.compiled:
            continue
        second = yield runs.ask("second call", watch=Watch.EXACT)
        both = (runs.side, runs.exact), (runs.side, second)
        if varying := [pair for pair in suspect if not pair.same_bits(*both)]:
            note = f"the {ROLES[runs.side]} gives other bits from one call to the next"
            evidence = evidence.with_note(note)
        tensors = [t for pair in varying if (t := _beyond_rounding(evidence, pair, runs, second))]
        if tensors:
            return evidence, _finding(tensors, _first_varying(runs.exact.nodes, second.nodes))
    return evidence, None


def _beyond_rounding(
    evidence: Evidence, pair: Pair, runs: Observed, second: Trace
) -> TensorFinding | None:
    scatter = _scatter(pair, runs.side, runs.exact, second)
    unshadowed = evidence.shadow(pair, runs.side) is Shadow.MISSING
    error, exact = rounding_error(pair, runs), pair.exact(runs.side, runs.pinned)
    own = 0.0 if error is None else sizes.relative(sizes.finite(error), exact)
    # A race changes real values only. Exact ones follow it only behind code without a shadow.
    if unshadowed:
        roundoff = precision_of(pair.real(runs.side, runs.plain).dtype).roundoff
        allowed = max(_RACING * roundoff, IMPRECISE * own)
    else:
        allowed = max(own / _RACING, _RACING * FLOAT64.roundoff)
    if scatter <= allowed:
        return None
    certain = not unshadowed or scatter > sizes.FAR_OFF
    # A reference that will not hold still says nothing about a candidate that varies too.
    certain &= runs.side == CANDIDATE or evidence.repeats_when_observed(pair, CANDIDATE)
    verdict = Verdict.DIFFERENT if certain else Verdict.INCONCLUSIVE
    detail = f"it varies in the {ROLES[runs.side]}, by more than rounding explains"
    return dataclasses.replace(described(pair, evidence.plain, verdict), detail=detail)


def _finding(tensors: list[TensorFinding], culprit: Culprit | None) -> Finding:
    worst = max(tensors, key=lambda tensor: tensor.verdict.severity)
    return Finding(
        verdict=worst.verdict,
        summary="A side gives other results each time, from the same inputs and seed.",
        culprit=culprit or Culprit(tensor=worst.name),
        worst=worst,
        cause="a cache or counter that closecall cannot reach and put back, an unseeded "
        "generator, or unwritten memory",
        advice=("build such state inside the side, or pass it as an argument",),
        tensors=tuple(tensors),
    )


def _first_varying(first: list[Node], second: list[Node]) -> Culprit | None:
    for node, again in zip(first, second, strict=False):
        made = not node.origin.stored or node.name
        if made and (node.op, node.bits) != (again.op, again.bits):
            return culprit_at(node, first)
    return None


def _scatter(pair: Pair, side: int, first: Trace, second: Trace) -> float:
    if not (pair.present(side, first) and pair.present(side, second)):
        return math.inf
    then, now = pair.exact(side, first), pair.exact(side, second)
    return sizes.relative(sizes.distance(then, now), then) if then.shape == now.shape else math.inf
