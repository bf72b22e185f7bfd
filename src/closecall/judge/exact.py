"""The exact test. Is it the same maths? It sets the two shadows against each other."""

import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.evidence import Evidence, Ruling, Test, exact_gap, rounding_error
from closecall.judge.moves import Moves
from closecall.judge.small_elements import unlike_small_elements
from closecall.measure import sizes
from closecall.measure.profiles import excess_bounds
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT64, SAME_MATHS, is_float
from closecall.types.roles import REFERENCE

# Up to here a gap may be float64 noise that the estimate missed, so that noise gets measured.
WORTH_MEASURING = 1e5


def _rule(evidence: Evidence, pair: Pair, moves: Moves | None) -> Ruling:
    ruling = _against_the_noise(evidence, pair, moves)
    if (
        moves is None
        and ruling.verdict.safe
        and (detail := unlike_small_elements(pair, evidence.sides))
    ):
        return Ruling(Verdict.DIFFERENT, EXACT, math.inf, detail=detail, small_only=True)
    return ruling


def _against_the_noise(evidence: Evidence, pair: Pair, moves: Moves | None) -> Ruling:
    if moves is None and (ruling := _from_profiles(evidence, pair)):
        return ruling
    gap = exact_gap(pair, evidence.sides)
    if gap is None:
        return Ruling(Verdict.DIFFERENT, EXACT, math.inf)
    exact = pair.exact(REFERENCE, evidence.sides[REFERENCE].exact)
    noise, allowed = _estimated_noise(evidence, pair, gap), float(SAME_MATHS)
    if moves:
        allowed = moves.harmless
        noise *= SAME_MATHS / allowed
        for runs in evidence.sides:
            noise = torch.maximum(noise, moves.of(runs.side, pair, gap))
    excess = sizes.excess(gap, noise, exact)
    limit = allowed * sizes.relative(noise, exact)
    # An output that is zero in theory, and zero on both sides, is no blind spot.
    is_zero = not excess if moves else limit >= sizes.FAR_OFF
    verdict = Verdict.ROUNDING if excess <= allowed else Verdict.DIFFERENT
    return Ruling(verdict, EXACT, excess, 0.0 if is_zero else limit)


EXACT = Test("exact", _rule)


def _estimated_noise(evidence: Evidence, pair: Pair, gap: Tensor) -> Tensor:
    """Float64 errs where the real dtype does, only that much less."""
    exact = pair.exact(REFERENCE, evidence.sides[REFERENCE].exact)
    if not is_float(exact):
        return torch.zeros_like(gap)
    noise = sizes.finite(sizes.wide(exact, gap)).abs()
    for runs in evidence.sides:
        error = None if runs.precision.is_double else rounding_error(pair, runs)
        if error is not None and error.shape == gap.shape:
            noise.add_(sizes.finite(error).to(gap.device), alpha=1 / runs.precision.roundoff)
    return noise.mul_(FLOAT64.roundoff)


def _from_profiles(evidence: Evidence, pair: Pair) -> Ruling | None:
    """A quick ruling on a large tensor that is far to one side of the line."""
    values, gap = evidence.values_profile(pair), evidence.gap_profile(pair)
    if values is None or gap is None:
        return None
    noise = values
    for runs in evidence.sides:
        if (error := evidence.error_profile(pair, runs.side)) is None:
            return None
        noise = noise.at_least(error.times(1 / runs.precision.roundoff))
    noise = noise.times(FLOAT64.roundoff)
    overall, at_most = excess_bounds(gap, noise)
    if at_most <= SAME_MATHS:
        limit = SAME_MATHS * sizes.ratio(noise.norm, values.norm)
        return Ruling(Verdict.ROUNDING, EXACT, overall, limit if limit < sizes.FAR_OFF else 0.0)
    if WORTH_MEASURING < overall < math.inf:
        return Ruling(Verdict.DIFFERENT, EXACT, overall)
    return None
