"""A side that does not repeat itself. Its own scatter must never be mistaken for rounding noise."""

import math

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Inquiry, Observed
from closecall.judge.evidence import Evidence, Ruling, rounding_error
from closecall.judge.location.locator import culprit_at
from closecall.measure import sizes
from closecall.types.finding import Culprit, Verdict
from closecall.types.graph import Node
from closecall.types.precision import FLOAT64, precision_of
from closecall.types.roles import CANDIDATE, ROLES
from closecall.types.trace import Trace, Watch

# A racing sum moves a result by a few roundings; a deep model amplifies that up to 160 times.
_RACING = 200


def judge_repeats(evidence: Evidence) -> Inquiry[bool]:
    """Rules on the results that vary by more than rounding, and says whether there are any."""
    for runs in evidence.sides:
        varying = [p for p in evidence.pairing.pairs if not evidence.watched(p, runs.side)]
        # Compiled code differs from its source program without varying.
        if not varying or runs.pinned.uncompiled:
            continue
        second = yield runs.ask("second call", watch=Watch.EXACT)
        varying = [
            p for p in varying if not p.same_bits((runs.side, runs.exact), (runs.side, second))
        ]
        if varying:
            evidence.notes.append(
                f"the {ROLES[runs.side]} gives other bits from one call to the next"
            )
        for pair in varying:
            scatter = _scatter(pair, runs.side, runs.exact, second)
            if scatter > _allowed(evidence, pair, runs):
                certain = not evidence.tainted(pair, runs.side) or scatter > sizes.FAR_OFF
                # A reference that will not hold still says nothing about the candidate.
                certain &= runs.side == CANDIDATE or evidence.watched(pair, CANDIDATE)
                evidence.rulings[pair] = Ruling(
                    Verdict.DIFFERENT if certain else Verdict.INCONCLUSIVE,
                    detail=f"it varies in the {ROLES[runs.side]}, by more than rounding explains",
                    blind=True,
                )
        if evidence.rulings:
            evidence.varying = _first_varying(runs.exact.nodes, second.nodes)
            return True
    return False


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


def _allowed(evidence: Evidence, pair: Pair, runs: Observed) -> float:
    """A race changes real values only. Exact ones follow it only behind code without a shadow."""
    error, exact = rounding_error(pair, runs), pair.exact(runs.side, runs.pinned)
    own = 0.0 if error is None else sizes.relative(sizes.finite(error), exact)
    if evidence.tainted(pair, runs.side):
        return max(
            _RACING * precision_of(pair.real(runs.side, runs.plain).dtype).roundoff, IMPRECISE * own
        )
    return max(own / _RACING, _RACING * FLOAT64.roundoff)
