"""The accuracy test. It sets the candidate's rounding error against the reference's."""

import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.evidence import Evidence, Ruling, Test, rounding_error
from closecall.judge.moves import Moves
from closecall.judge.observed import Observed, Sides
from closecall.measure import sizes
from closecall.measure.profiles import excess_bounds, rows_apart
from closecall.types.finding import Verdict
from closecall.types.precision import Precision, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE

# Harmless rewrites reach 12 times the reference's error, and known losses of precision start
# near 40. This is midway on a log scale: a little over four bits.
IMPRECISE = 20
# Two sound implementations seldom differ in error by more than this. It is the line where there
# is no exact test, so that a bug shows only above the noise, and for a loss that has one cause.
WITHIN_NOISE = 4
# The noise model rounds every op and every summed term; real kernels fuse, and sum in wider types.
_MODEL_OVERSTATES = 2.5
# The RMS error of one rounding, as a share of its bound.
RMS_OF_ROUNDING = 0.4


def _rule(evidence: Evidence, pair: Pair, moves: Moves | None) -> Ruling:
    maths = evidence.rulings[pair].maths or evidence.rulings[pair]
    candidate = evidence.sides[CANDIDATE]
    if candidate.precision.is_double and not moves:
        # The shadow of a float64 run rounds just as the run does, so only moves show its error.
        return Ruling(Verdict.INCONCLUSIVE, ACCURACY, limit=maths.limit, maths=maths)
    excess = None if moves else _from_profiles(evidence, pair)
    excess = _excess(pair, evidence.sides, moves) if excess is None else excess
    if excess <= IMPRECISE:
        return maths.but(maths.verdict, excess=excess)
    detail = None
    if excess == math.inf and not pair.real(CANDIDATE, candidate.pinned).isfinite().all():
        detail = "the candidate has NaN or infinity where the exact value is finite"
    elif not maths.verdict.safe:
        detail = "a bug smaller than this error cannot be ruled out"
    return Ruling(Verdict.IMPRECISE, ACCURACY, excess, maths.limit, detail, maths=maths)


ACCURACY = Test("accuracy", _rule)


def as_if(anchor: Observed, subject: Observed) -> tuple[Precision, Precision] | None:
    """A side that declares a coarser precision is held to what the other would do in it."""
    coarser = subject.precision.coarser_than(anchor.precision)
    return (anchor.precision, subject.precision) if coarser else None


def one_rounding(pair: Pair, sides: Sides, exact: Tensor) -> Tensor:
    """The error of rounding a result once, which no side can avoid."""
    unit, dtype = _unit(pair, sides), pair.real(CANDIDATE, sides[CANDIDATE].plain).dtype
    floor = sizes.finite(sizes.wide(exact)).abs()
    if dtype.is_floating_point and precision_of(dtype).roundoff <= unit:
        # Below the normal range the spacing stops shrinking.
        floor = floor.clamp(min=torch.finfo(dtype).tiny).where(floor > 0, 0)
    return floor.mul_(unit * RMS_OF_ROUNDING)


def _unit(pair: Pair, sides: Sides) -> float:
    """No result can be nearer than its own dtype allows, unless that dtype is itself a downcast."""
    reference, candidate = (
        precision_of(pair.real(runs.side, runs.plain).dtype).roundoff for runs in sides
    )
    declared = sides[CANDIDATE].precision.roundoff
    return max(reference, declared if as_if(*sides) else min(candidate, declared))


def _from_profiles(evidence: Evidence, pair: Pair) -> float | None:
    """A quick answer for a large tensor that is well within the line."""
    values = evidence.values_profile(pair)
    reference, candidate = (evidence.error_profile(pair, side) for side in (REFERENCE, CANDIDATE))
    if not (values and reference and candidate):
        return None
    if not candidate.rows.shape == reference.rows.shape == values.rows.shape:
        return None
    noise = reference.at_least(values.times(_unit(pair, evidence.sides) * RMS_OF_ROUNDING))

    def errors_in(rows: Tensor) -> tuple[Tensor, Tensor]:
        errors = [
            rows_apart(
                pair.real(runs.side, runs.pinned), pair.exact(runs.side, runs.error_run), rows
            )
            for runs in evidence.sides
        ]
        return errors[CANDIDATE], errors[REFERENCE]

    overall, at_most = excess_bounds(candidate, noise)
    if at_most > IMPRECISE:
        _, at_most = excess_bounds(candidate, noise, errors_in)
    return overall if at_most <= IMPRECISE else None


def _excess(pair: Pair, sides: Sides, moves: Moves | None) -> float:
    reference_error, error = (rounding_error(pair, runs) for runs in sides)
    if error is None:
        return 0.0
    exact = pair.exact(CANDIDATE, sides[CANDIDATE].error_run)
    noise = one_rounding(pair, sides, exact)
    if reference_error is not None and reference_error.shape == error.shape:
        reference_error = reference_error.to(error.device)
        if not reference_error.sum().isfinite():
            error = error.masked_fill(error.isinf() & reference_error.isinf(), 0)
        noise = torch.maximum(noise, sizes.finite(reference_error))
        if moves:
            like_for_like = sides[CANDIDATE].precision.is_double or as_if(*sides)
            typical = moves.of(REFERENCE, pair, error) / (1 if like_for_like else _MODEL_OVERSTATES)
            noise = torch.maximum(noise, typical)
    elif reference_error is not None and (elements := reference_error.numel()):
        # A flipped decision changed a shape, so only the overall sizes can be compared.
        noise = noise.clamp(min=sizes.norm(sizes.finite(reference_error)) / elements**0.5)
    if moves:
        error = torch.maximum(error, moves.of(CANDIDATE, pair, error))
    return sizes.excess(error, noise, exact)
