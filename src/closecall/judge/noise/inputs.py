"""Lost digits or other maths? Without a shadow, only runs on other inputs can tell."""

import math

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.end_to_end import END_TO_END
from closecall.judge.evidence import Evidence, Ruling
from closecall.judge.noise.source import NoiseSource
from closecall.judge.residuals import Residual, Residuals
from closecall.types.finding import Verdict
from closecall.types.roles import CANDIDATE

# No loss of digits explains a result that is off by this share.
_GROSS = 0.5
# A flipped decision swaps one plausible value for another, and cannot be off by this many times.
_GARBAGE = 4


class _InputDependentRounding(NoiseSource):
    def explain(self, evidence: Evidence, failing: list[Pair]) -> Inquiry[Evidence]:
        """Rounding falls anew when the inputs move; a bug stays."""
        residuals = Residuals(evidence, failing[0])
        before = {
            pair: residual
            for pair, residual in residuals.as_given(failing).items()
            if evidence.rulings[pair].excess < math.inf and residual.worst < _GARBAGE
        }
        moved = yield from residuals.on(list(before) if residuals.can_move else [], jitter=1)
        rulings, steady = {}, {}
        for pair, residual in before.items():
            ruling = evidence.rulings[pair]
            if pair not in moved:
                if ruling.excess <= IMPRECISE:
                    detail = "it is beyond the noise, and no run on other inputs can tell why"
                    rulings[pair] = ruling.but(Verdict.INCONCLUSIVE, detail=detail)
            elif residual.stays_in(moved[pair]):
                steady[pair] = residual
            elif ruling.excess > IMPRECISE and moved[pair].excess <= WITHIN_NOISE:
                detail = "it is far off on these inputs, and right on nearby ones"
                rulings[pair] = ruling.but(Verdict.INCONCLUSIVE, detail=detail)
            elif residual.worst < _GROSS:
                rulings[pair] = _only_rounding(ruling, residuals)
        vanished, untested = yield from _without_rounding(residuals, steady)
        for pair in (*vanished, *untested):
            ruling = evidence.rulings[pair]
            if ruling.excess <= IMPRECISE:
                detail = "a small steady error: a long sum, or a bug in this dtype alone"
                rulings[pair] = ruling.but(Verdict.INCONCLUSIVE, detail=detail)
            elif pair in vanished:
                rulings[pair] = _only_rounding(ruling, residuals)
        return evidence.with_rulings(rulings)


def _without_rounding(
    residuals: Residuals, steady: dict[Pair, Residual]
) -> Inquiry[tuple[list[Pair], list[Pair]]]:
    """Long sums and rounded weights stay too, but vanish where there is nothing to round.

    Returns the pairs whose error vanished, and those for which a side refused the runs.
    """
    wider = yield from residuals.on(list(steady) if residuals.can_widen else [], wider=True)
    shrunk = [pair for pair in wider if wider[pair].size < steady[pair].size / WITHIN_NOISE**2]
    whole = yield from residuals.on([pair for pair in steady if pair not in wider], integers=True)
    # Whole numbers saturate activations and dwarf an epsilon, which hides a bug as well. So they
    # count only if the anchor, too, was left with nothing to round.
    vanished = shrunk + [
        pair
        for pair, residual in whole.items()
        if residual.excess <= WITHIN_NOISE and residual.noise_in_roundoffs <= 1
    ]
    return vanished, [pair for pair in steady if pair not in wider and pair not in whole]


def _only_rounding(ruling: Ruling, residuals: Residuals) -> Ruling:
    lossy = ruling.excess > IMPRECISE and residuals.subject.side == CANDIDATE
    limit = ruling.limit * ruling.excess / WITHIN_NOISE
    return ruling.but(Verdict.IMPRECISE if lossy else Verdict.ROUNDING, limit=limit)


INPUT_DEPENDENT_ROUNDING = _InputDependentRounding(name="other inputs", test=END_TO_END)
