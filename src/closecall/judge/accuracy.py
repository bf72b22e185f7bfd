"""As accurate? The candidate's rounding error, against what the reference's leads one to expect."""

import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.asks import Inquiry, Observed
from closecall.judge.evidence import (
    Evidence,
    Shakes,
    Sides,
    error_run,
    rounding_error,
    until_explained,
)
from closecall.measure import sizes
from closecall.measure.profiles import excess_bounds, rows_apart
from closecall.types.finding import Verdict
from closecall.types.precision import Precision, is_float, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Perturbation, Watch

# Harmless rewrites reach 12 times the reference's error, and known losses of precision start
# near 40. This is midway on a log scale: a little over four bits.
IMPRECISE = 20
# The noise model rounds every op and every summed term; real kernels fuse, and sum in wider types.
_MODEL_OVERSTATES = 2.5
# The RMS error of one rounding, as a share of its bound.
_RMS_OF_ROUNDING = 0.4


def judge_accuracy(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    reference, candidate = evidence.sides
    pairs = [pair for pair in pairs if is_float(pair.real(CANDIDATE, candidate.plain))]
    if not pairs:
        return
    shakes = [_model_of(reference, candidate)]
    own = None
    if candidate.pinned.precision.is_double:
        # The shadow of a float64 run rounds just as the run does, so its error must be estimated.
        own = _model_of(candidate, candidate)
        shakes.append(own)

    def measure(pair: Pair) -> float:
        return _excess(pair, evidence.sides, shakes[0], own)

    plain = {} if own else {pair: _plain_excess(evidence, pair) for pair in pairs}
    excesses = {
        pair: measure(pair) if (known := plain.get(pair)) is None else known for pair in pairs
    }
    if doubtful := [pair for pair in pairs if excesses[pair] > IMPRECISE or own]:
        excesses |= yield from until_explained(doubtful, shakes, measure, IMPRECISE)
    for pair, excess in excesses.items():
        ruling = evidence.rulings[pair]
        ruling.excess = excess
        if excess > IMPRECISE:
            ruling.verdict = Verdict.IMPRECISE
            if excess == math.inf and not pair.real(CANDIDATE, candidate.pinned).isfinite().all():
                ruling.detail = "the candidate has NaN or infinity where the exact value is finite"


def as_if(anchor: Observed, subject: Observed) -> tuple[Precision, Precision] | None:
    """A side that declares a coarser dtype is held to what the other would do in that dtype."""
    coarser = subject.pinned.precision.roundoff > anchor.pinned.precision.roundoff
    return (anchor.pinned.precision, subject.pinned.precision) if coarser else None


def _plain_excess(evidence: Evidence, pair: Pair) -> float | None:
    """For a large tensor that is well within the line."""
    values = evidence.values_profile(pair)
    theirs, ours = (evidence.error_profile(pair, side) for side in (REFERENCE, CANDIDATE))
    if not (
        values and theirs and ours and ours.rows.shape == theirs.rows.shape == values.rows.shape
    ):
        return None
    floor = values.times(_unit(pair, evidence.sides) * _RMS_OF_ROUNDING)
    noise = theirs.at_least(floor)

    def errors_in(rows: Tensor) -> tuple[Tensor, Tensor]:
        reference, candidate = (
            rows_apart(
                pair.real(runs.side, runs.pinned), pair.exact(runs.side, error_run(runs)), rows
            )
            for runs in evidence.sides
        )
        return candidate, reference

    overall, at_most = excess_bounds(ours, noise)
    if at_most > IMPRECISE:
        _, at_most = excess_bounds(ours, noise, errors_in)
    return overall if at_most <= IMPRECISE else None


def _unit(pair: Pair, sides: Sides) -> float:
    """No result can be nearer than its own dtype allows, unless that dtype is itself a downcast."""
    reference, candidate = (pair.real(runs.side, runs.plain).dtype for runs in sides)
    unit = max(
        precision_of(reference).roundoff,
        min(precision_of(candidate).roundoff, sides[CANDIDATE].pinned.precision.roundoff),
    )
    if as_if(*sides):
        return max(unit, sides[CANDIDATE].pinned.precision.roundoff)
    return unit


def one_rounding(pair: Pair, sides: Sides, exact: Tensor) -> Tensor:
    unit, candidate = _unit(pair, sides), pair.real(CANDIDATE, sides[CANDIDATE].plain).dtype
    floor = sizes.finite(sizes.wide(exact)).abs()
    if candidate.is_floating_point and precision_of(candidate).roundoff <= unit:
        # Below the normal range the spacing stops shrinking.
        floor = floor.clamp(min=torch.finfo(candidate).tiny).where(floor > 0, 0)
    return floor.mul_(unit * _RMS_OF_ROUNDING)


def _model_of(runs: Observed, candidate: Observed) -> Shakes:
    """Measured error can be small by luck; rounding every op again at random shows the typical."""
    stand_in = as_if(runs, candidate)
    float64 = runs.pinned.precision.is_double and not stand_in
    watch = Watch.PINNED if error_run(runs) is runs.pinned else Watch.EXACT

    def perturbation(seed: int) -> Perturbation:
        return Perturbation(
            seed=seed, rounding=0 if float64 else 1, float64=float64, as_if=stand_in
        )

    return Shakes(runs, watch, perturbation, "rounding noise")


def _excess(pair: Pair, sides: Sides, model: Shakes, own: Shakes | None) -> float:
    error, theirs = rounding_error(pair, sides[CANDIDATE]), rounding_error(pair, sides[REFERENCE])
    if error is None:
        return 0.0
    exact = pair.exact(CANDIDATE, error_run(sides[CANDIDATE]))
    noise = one_rounding(pair, sides, exact)
    if theirs is not None and theirs.shape == error.shape:
        theirs = theirs.to(error.device)
        if not theirs.sum().isfinite():
            error = error.masked_fill(error.isinf() & theirs.isinf(), 0)
        typical = model.noise(pair, error)
        if not (own or as_if(*sides)):
            typical = typical / _MODEL_OVERSTATES
        noise = torch.maximum(torch.maximum(noise, sizes.finite(theirs)), typical)
    elif theirs is not None and theirs.numel():
        # A flipped decision changed a shape, so only the overall sizes can be compared.
        noise = noise.clamp(min=sizes.norm(sizes.finite(theirs)) / theirs.numel() ** 0.5)
    if own:
        error = torch.maximum(error, own.noise(pair, error))
    return sizes.excess(error, noise, exact)
