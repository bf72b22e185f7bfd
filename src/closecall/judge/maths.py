"""Same maths? The two sides' exact values, against what float64 and their constants leave open."""

import dataclasses
import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge import constants
from closecall.judge.asks import Inquiry, Observed, again, observe
from closecall.judge.evidence import (
    Evidence,
    Ruling,
    Shakes,
    exact_gap,
    rounding_error,
    until_explained,
)
from closecall.measure import sizes
from closecall.measure.profiles import excess_bounds
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT64, is_float
from closecall.types.trace import Kind, Perturbation, Watch

# Harmless pairs stay within a few times float64's own noise, and the smallest bugs that change a
# float32 bit are 1e5 times it. The line is near the harmless end, where a mistake is the lesser.
SAME_MATHS = 100
# Up to here a gap may be float64 noise that the estimate missed, so that noise gets measured.
WORTH_MEASURING = 1e5
# Multiples of the move that half a last place in the constants gives. Weights folded in their own
# dtype are rounded several times over and reach 1.4. Between the two lines nothing can be said.
_CONSTANTS_EXPLAIN = 1.7
_CONSTANTS_CANNOT_EXPLAIN = 3
# A test that would miss a difference of this share of an output has shown nothing.
BLIND = 0.5


def judge_maths(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    """Rules on `pairs`: `rounding` where the maths is the same. Each pass runs only on doubt."""

    def doubtful() -> list[Pair]:
        return [pair for pair in pairs if evidence.rulings[pair].verdict is not Verdict.ROUNDING]

    _rule(evidence, pairs)
    if doubtful() and (yield from _share_constants(evidence)):
        _rule(evidence, pairs)
    if doubtful() and any(runs.exact.fragile for runs in evidence.sides):
        yield from _step_off_ties(evidence, pairs, len(doubtful()))
    if doubtful():
        yield from _measure_float64(evidence, doubtful())
    if doubtful():
        yield from _allow_for_constants(evidence, doubtful())
    for pair in pairs:
        ruling = evidence.rulings[pair]
        if ruling.verdict is Verdict.ROUNDING and pair.kind is Kind.OUTPUT and ruling.limit > BLIND:
            ruling.verdict = Verdict.INCONCLUSIVE
            ruling.detail = "even in float64 it is mostly noise, so a bug could not be seen"


def _estimated_noise(evidence: Evidence, pair: Pair, gap: Tensor) -> Tensor:
    """Float64 errs where the real dtype does, only that much less."""
    reference = evidence.sides[0]
    exact = pair.exact(0, reference.exact)
    if not is_float(exact):
        return torch.zeros_like(gap)
    noise = sizes.finite(sizes.wide(exact, gap)).abs()
    for runs in evidence.sides:
        error = (
            rounding_error(pair, runs)
            if runs.pinned.precision.roundoff > FLOAT64.roundoff
            else None
        )
        if error is not None and error.shape == gap.shape:
            noise.add_(sizes.finite(error).to(gap.device), alpha=1 / runs.pinned.precision.roundoff)
    return noise.mul_(FLOAT64.roundoff)


def _ruling(evidence: Evidence, pair: Pair, shakes: list[Shakes], allowed: float) -> Ruling:
    gap = exact_gap(pair, evidence.sides)
    if gap is None:
        return Ruling(Verdict.DIFFERENT, math.inf)
    exact = pair.exact(0, evidence.sides[0].exact)
    noise = _estimated_noise(evidence, pair, gap)
    if shakes:
        noise *= SAME_MATHS / allowed
        for side in shakes:
            noise = torch.maximum(noise, side.noise(pair, gap))
    excess = sizes.excess(gap, noise, exact)
    verdict = Verdict.ROUNDING if excess <= allowed else Verdict.DIFFERENT
    limit = allowed * sizes.relative(noise, exact) if excess or not shakes else 0.0
    # An output that is zero in theory and zero on both sides is not a blind spot.
    return Ruling(verdict, excess, limit if shakes or limit < sizes.FAR_OFF else 0.0)


def _rule(evidence: Evidence, pairs: list[Pair]) -> None:
    for pair in pairs:
        ruling = _plain_ruling(evidence, pair) or _ruling(evidence, pair, [], SAME_MATHS)
        evidence.rulings[pair] = ruling


def _plain_ruling(evidence: Evidence, pair: Pair) -> Ruling | None:
    """For a large tensor that is far to one side of the line."""
    values, gap = evidence.values_profile(pair), evidence.gap_profile(pair)
    if values is None or gap is None:
        return None
    noise = values
    for runs in evidence.sides:
        if (error := evidence.error_profile(pair, runs.side)) is None:
            return None
        noise = noise.at_least(error.times(1 / runs.pinned.precision.roundoff))
    noise = noise.times(FLOAT64.roundoff)
    overall, at_most = excess_bounds(gap, noise)
    if at_most <= SAME_MATHS:
        limit = SAME_MATHS * sizes.ratio(noise.norm, values.norm)
        return Ruling(Verdict.ROUNDING, overall, limit if limit < sizes.FAR_OFF else 0.0)
    return Ruling(Verdict.DIFFERENT, overall) if WORTH_MEASURING < overall < math.inf else None


def _share_constants(evidence: Evidence) -> Inquiry[bool]:
    sides = list(evidence.sides)
    for side, runs in enumerate(evidence.sides):
        if changes := constants.reconciling_changes(evidence.sides, side, evidence.pairing):
            request = dataclasses.replace(runs.request, **changes)
            fresh = yield from observe(side, request, runs.plain)
            sides[side] = fresh.beside(evidence.sides[1 - side])
    changed = any(new is not old for new, old in zip(sides, evidence.sides, strict=True))
    evidence.sides = sides[0], sides[1]
    return changed


def _step_off_ties(evidence: Evidence, pairs: list[Pair], in_doubt: int) -> Inquiry[None]:
    first = yield from again(evidence.sides[0], "off exact ties", off_ties=True)
    second = yield from again(evidence.sides[1], "off exact ties", off_ties=True)
    trial = dataclasses.replace(evidence, sides=(first, second), rulings={})
    _rule(trial, pairs)
    if len(trial.ruled(Verdict.DIFFERENT)) < in_doubt:
        evidence.sides = trial.sides
        evidence.rulings |= trial.rulings
        evidence.notes.append("some values sit exactly on a tie, where rounding picks the side")


def _measure_float64(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    def unsure(pair: Pair, runs: Observed) -> bool:
        """Without digits to spare, the real error does not tell how far float64's has grown."""
        if runs.pinned.precision.is_double:
            return True
        values, errors = evidence.values_profile(pair), evidence.error_profile(pair, runs.side)
        if values and errors:
            return errors.norm > sizes.FAR_OFF * values.norm
        error = rounding_error(pair, runs)
        exact = pair.exact(runs.side, runs.pinned) if error is not None else None
        if error is None or exact is None or error.shape != sizes.wide(exact).shape:
            return False
        return sizes.relative(error, exact) > sizes.FAR_OFF

    def worth_measuring(pair: Pair) -> bool:
        excess = evidence.rulings[pair].excess
        saturated = (unsure(pair, runs) for runs in evidence.sides)
        return excess <= WORTH_MEASURING or (excess < math.inf and any(saturated))

    # One result that is plainly different settles the verdict.
    if not all(map(worth_measuring, pairs)):
        return
    shakes = [
        Shakes(
            runs, Watch.PINNED, lambda seed: Perturbation(seed=seed, float64=True), "float64 noise"
        )
        for runs in evidence.sides
    ]
    yield from _rule_with(evidence, pairs, shakes, SAME_MATHS)


def _allow_for_constants(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    tensors = evidence.loose_constants = constants.loose_constants(evidence.sides, evidence.pairing)
    scalars = evidence.loose_scalars = constants.loose_scalars(evidence.sides)

    def shakes_of(runs: Observed) -> Shakes:
        perturbation = Perturbation(
            seed=0,
            constants=tensors[runs.side],
            scalars=scalars[runs.side],
            tables=has_table(1 - runs.side),
        )
        return Shakes(
            runs,
            Watch.EXACT,
            lambda seed: dataclasses.replace(perturbation, seed=seed),
            "constants",
        )

    def has_table(side: int) -> bool:
        """A stored table carries the error that computing it costs the other side."""
        stored = evidence.sides[side].exact.constants
        return any(bits in stored and stored[bits].numel() > 1 for bits in tensors[side])

    loose = [
        runs
        for runs in evidence.sides
        if tensors[runs.side] or scalars[runs.side] or has_table(1 - runs.side)
    ]
    if not loose:
        return
    yield from _rule_with(evidence, pairs, list(map(shakes_of, loose)), _CONSTANTS_EXPLAIN)
    for pair in pairs:
        ruling = evidence.rulings[pair]
        if _CONSTANTS_EXPLAIN < ruling.excess <= _CONSTANTS_CANNOT_EXPLAIN:
            ruling.verdict = Verdict.INCONCLUSIVE
            ruling.detail = (
                f"the gap is {ruling.excess:.1f} times what rounding the constants that only one "
                "side has would give: a small bug, or constants that were rounded several times"
            )
    if not evidence.ruled(Verdict.DIFFERENT):
        evidence.notes.append(
            "constants that only one side has (folded weights, tables or typed digits) are known "
            "only to their last place, and that sets the limit"
        )


def _rule_with(
    evidence: Evidence, pairs: list[Pair], shakes: list[Shakes], allowed: float
) -> Inquiry[None]:
    def measure(pair: Pair) -> float:
        evidence.rulings[pair] = _ruling(evidence, pair, shakes, allowed)
        return evidence.rulings[pair].excess

    yield from until_explained(pairs, shakes, measure, allowed)
