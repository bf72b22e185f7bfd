"""Half precision hides small bugs. A kernel that also runs in float32 shows them there."""

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Shadow
from closecall.judge.residuals import Residuals
from closecall.types.finding import Verdict
from closecall.types.wording import size

# A kernel may go on rounding to half precision in a wider run; chance must not convict it.
_JITTERS = 3


def look_under_the_noise(evidence: Evidence, pairs: list[Pair]) -> Inquiry[Evidence]:
    """For pairs that have passed, and that share an anchor."""
    residuals = Residuals(evidence, pairs[0])
    subject = residuals.subject
    pairs = [pair for pair in pairs if evidence.shadow(pair, subject.side) is Shadow.MISSING]
    if not (pairs and subject.precision.is_half and residuals.can_widen and residuals.can_move):
        return evidence
    narrow = residuals.as_given(pairs)
    wider = yield from residuals.on(pairs, wider=True)
    # A kernel that is worse in the wider dtype was not written for it.
    pairs = [pair for pair in wider if pair in narrow and wider[pair].size < 2 * narrow[pair].size]
    steady = beyond = [pair for pair in pairs if wider[pair].excess > IMPRECISE]
    for seed in range(1, _JITTERS + 1):
        moved = yield from residuals.on(steady, wider=True, jitter=seed)
        steady = [pair for pair in steady if pair in moved and wider[pair].stays_in(moved[pair])]
    rulings = {}
    for pair in pairs:
        ruling = evidence.rulings[pair]
        if pair not in beyond:
            limit = min(ruling.limit, IMPRECISE * wider[pair].noise)
            rulings[pair] = ruling.but(ruling.verdict, limit=limit)
        elif pair in steady:
            detail = f"rerun in float32, a steady difference of {size(wider[pair].size)} remains"
            rulings[pair] = ruling.but(Verdict.DIFFERENT, wider=True, detail=detail)
    return evidence.with_rulings(rulings)
