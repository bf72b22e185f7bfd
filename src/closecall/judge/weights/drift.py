"""Differences that no exact pattern explains. None of them is ever called rounding."""

import math

import numpy as np

from closecall.align.weights.guesses import RELATED
from closecall.judge.weights.blocks import equal_values
from closecall.judge.weights.casts import spacing
from closecall.judge.weights.explanation import Explanation
from closecall.judge.weights.pair import Pair
from closecall.judge.weights.places import index_text
from closecall.judge.weights.values import share
from closecall.types.finding import Verdict
from closecall.types.wording import size

# Recomputing a weight, as merging or folding does, takes a few roundings, each maybe of a sum.
_STATE_ROUNDOFFS = 32
# That many would be 12% in bfloat16, whose sums are taken in float32 and rounded once.
_STATE_CEILING = 2.0**-7
# An output may have passed through a deep model in bfloat16, whatever it is stored in.
_OUTPUT_CEILING = 0.1
# The largest of a billion normal errors is about 6 times their RMS.
_PEAK_TO_RMS = 6
# Independent values correlate by 1/sqrt(n), and rarely by this many times that.
_CHANCE_SIGMAS = 4
# No training or initialisation is this far off; stray bytes read as floats are.
_WILD_FACTOR = 1e6


def is_related(pair: Pair) -> bool:
    return (pair.correlation or 0.0) >= RELATED


def could_be_rounding(pair: Pair, outputs: bool) -> bool:
    if not (pair.reference.is_floating_point() and pair.candidate.is_floating_point()):
        return False
    if outputs:
        limit, peak = _OUTPUT_CEILING, _PEAK_TO_RMS * _OUTPUT_CEILING
    else:
        limit = max(min(_STATE_ROUNDOFFS * pair.roundoff, _STATE_CEILING), 2 * pair.roundoff)
        peak = min(_PEAK_TO_RMS * _STATE_ROUNDOFFS * pair.roundoff, 2 * max(limit, _STATE_CEILING))
    if pair.difference is None or pair.difference > limit:
        return False
    return not any(
        (np.abs(new - old) > peak * np.maximum(np.abs(old), pair.scale)).any()
        for old, new in pair.blocks()
    )


def undecided(pair: Pair, outputs: bool) -> Explanation:
    ulps = 0.0
    for old, new in pair.blocks():
        # Near zero an element's own ulp is far below the rounding of the sum that made it.
        step = spacing(np.maximum(np.abs(old), pair.scale), pair.dtype)
        ulps = max(ulps, float(np.nan_to_num(np.abs(new - old) / step).max()))
    return Explanation(
        "close, but not equal" if outputs else "changed by no more than rounding could",
        f": by up to {size(ulps)} ulp at the tensor's scale{share(pair)}",
        Verdict.INCONCLUSIVE,
        "Stored values cannot tell rounding from a small real change. "
        "Run closecall.compare on the code that made them.",
    )


def explain_drift(pair: Pair) -> Explanation:
    if pair.changed == 0:
        return Explanation("changed", " in digits that float64 cannot hold")
    if pair.changed == 1:
        return _one_element(pair)
    if 2 * pair.changed <= pair.numel:
        return Explanation("partly changed", f",{share(pair)}, by up to {size(pair.gap.peak)}")
    if pair.after.peak > _WILD_FACTOR * max(pair.before.peak, 1.0):
        return Explanation(
            "unrelated", f", with values up to {size(pair.after.peak)}, as in stray memory"
        )
    correlation = pair.correlation
    chance = min(_CHANCE_SIGMAS / math.sqrt(max(pair.finite, 1)), 1 - (1 - RELATED) ** 3)
    if correlation is not None and abs(correlation) < chance and (pair.difference or 1) > RELATED:
        spread = math.sqrt(pair.spread(pair.after) / (pair.spread(pair.before) or math.inf))
        if 1 / 2 < spread < 2:
            return Explanation(
                "unrelated",
                ", with a like spread, as after another initialisation",
                advice="Check that those tensors were loaded: strict=False skips them silently.",
            )
        return Explanation("unrelated", f", with {size(spread)} times the spread")
    amount = f" by {size(pair.difference)} of its size" if pair.difference else ""
    return Explanation("changed", f"{amount or ' from zero' * (not pair.scale)}{share(pair)}")


def _one_element(pair: Pair) -> Explanation:
    position = 0
    for old, new in pair.blocks():
        if len(found := np.flatnonzero(~equal_values(old, new))):
            break
        position += len(old)
    values = f"from {old[found[0]]:.9g} to {new[found[0]]:.9g}"
    if pair.numel == 1:
        return Explanation("changed", f" {values}")
    index = index_text(position + int(found[0]), tuple(pair.reference.shape))
    return Explanation("one element changed", f", at {index}, {values}")
