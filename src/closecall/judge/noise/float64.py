"""The shadows round too. The exact test estimates that, and here it is measured."""

import math

from closecall.align.results import Pair
from closecall.judge.evidence import Evidence, rounding_error
from closecall.judge.exact import EXACT, WORTH_MEASURING
from closecall.judge.moves import Rerun
from closecall.judge.noise.source import Perturbed
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.types.precision import SAME_MATHS
from closecall.types.trace import Perturbation, Watch


def _reruns(evidence: Evidence, failing: list[Pair]) -> list[Rerun]:
    def worth_measuring(pair: Pair) -> bool:
        excess = evidence.rulings[pair].excess
        saturated = (_has_no_digits_to_spare(evidence, pair, runs) for runs in evidence.sides)
        return excess <= WORTH_MEASURING or (excess < math.inf and any(saturated))

    # One result that is plainly different settles the verdict.
    if not all(map(worth_measuring, failing)):
        return []
    return [Rerun(runs, Watch.PINNED, Perturbation(float64=True)) for runs in evidence.sides]


def _has_no_digits_to_spare(evidence: Evidence, pair: Pair, runs: Observed) -> bool:
    """Then the real error does not tell how far float64's has grown."""
    if runs.precision.is_double:
        return True
    values, errors = evidence.values_profile(pair), evidence.error_profile(pair, runs.side)
    if values and errors:
        return errors.norm > sizes.FAR_OFF * values.norm
    if (error := rounding_error(pair, runs)) is None:
        return False
    exact = pair.exact(runs.side, runs.pinned)
    return error.shape == sizes.wide(exact).shape and sizes.relative(error, exact) > sizes.FAR_OFF


FLOAT64_ROUNDING = Perturbed(name="float64 noise", test=EXACT, reruns=_reruns, harmless=SAME_MATHS)
