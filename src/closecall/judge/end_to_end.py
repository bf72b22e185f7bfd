"""The end-to-end test, for real values that no shadow went along with.

The side with the better shadow is the anchor. The other side's real values are set against the
anchor's exact ones, and the anchor's own error is the noise.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE, one_rounding
from closecall.judge.evidence import Evidence, Ruling, Shadow, Test, rounding_error
from closecall.judge.moves import Moves
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.types.finding import Verdict
from closecall.types.precision import is_float, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE

# A loss is a long sum, whose roundings the noise model counts as one, with nothing to average over.
_FEW_NUMBERS_ROUNDINGS = 3


class Baseline(NamedTuple):
    """Exact values, and the error that a sound run makes in each."""

    exact: Tensor
    noise: Tensor

    @classmethod
    def of(cls, exact: Tensor, sound: Tensor) -> "Baseline":
        floor = sizes.finite(sizes.wide(exact)).abs() * precision_of(sound.dtype).roundoff / 2
        return cls(exact, torch.maximum(sizes.distance(exact, sound), floor))

    def excess(self, real: Tensor | None) -> float:
        """How many times the noise `real` is from exact."""
        if real is None or real.shape != self.exact.shape:
            return math.inf
        return self.excess_of(sizes.distance(self.exact, real))

    def excess_of(self, gap: Tensor) -> float:
        # An overflow that the sound run has too is no fault.
        gap = gap.masked_fill(gap.isinf() & self.noise.isinf(), 0)
        return sizes.excess(gap, self.noise, self.exact)


def anchor_and_subject(evidence: Evidence, pair: Pair) -> tuple[Observed, Observed]:
    def merit(runs: Observed) -> tuple[bool, ...]:
        shadow = evidence.shadow(pair, runs.side)
        repeats = evidence.repeats_when_observed(pair, runs.side)
        return shadow is not Shadow.MISSING, not runs.replayed, repeats, runs.side == REFERENCE

    anchor = max(evidence.sides, key=merit)
    return anchor, evidence.sides[1 - anchor.side]


def _rule(evidence: Evidence, pair: Pair, moves: Moves | None) -> Ruling:
    anchor, subject = anchor_and_subject(evidence, pair)
    if (values := _exact_and_real(pair, anchor, subject)) is None:
        return Ruling(Verdict.DIFFERENT, END_TO_END, math.inf, real_only=True)
    exact, real = values
    gap, anchor_error = sizes.distance(exact, real), _plain_error(pair, anchor, exact)
    noise = moves.of(anchor.side, pair, gap) if moves else torch.zeros_like(gap)
    if is_float(exact):
        roundings = _FEW_NUMBERS_ROUNDINGS if exact.numel() < sizes.STEADY_FROM else 1
        noise = torch.maximum(noise, roundings * one_rounding(pair, evidence.sides, exact))
    if anchor_error is not None and not anchor.replayed:
        noise = torch.maximum(noise, anchor_error)
    elif anchor_error is not None:
        # Its real values are as suspect as the other side's, and cannot vouch for them.
        gap = torch.maximum(gap, anchor_error)
    excess, noise = Baseline(exact, noise).excess_of(gap), sizes.finite(noise)
    verdict = Verdict.ROUNDING if excess <= WITHIN_NOISE else Verdict.DIFFERENT
    limit = WITHIN_NOISE * sizes.relative(noise, exact)
    return Ruling(verdict, END_TO_END, excess, limit, real_only=True)


END_TO_END = Test("end to end", _rule)


def imprecise_anchor(evidence: Evidence, pair: Pair) -> Ruling | None:
    """Where the candidate's own error has served as the noise, it may be what is too large."""
    anchor, subject = anchor_and_subject(evidence, pair)
    values = _exact_and_real(pair, anchor, subject) if anchor.side == CANDIDATE else None
    if values is None or not is_float(values[0]) or values[0].numel() < sizes.STEADY_FROM:
        return None
    exact, reference = values
    flipped = anchor.pinned.flips and not anchor.replayed
    error = rounding_error(pair, anchor) if flipped else _plain_error(pair, anchor, exact)
    expected = sizes.finite(sizes.distance(exact, reference))
    if error is None or error.shape != expected.shape:
        return None
    expected = torch.maximum(expected, one_rounding(pair, evidence.sides, exact))
    scale = max(anchor.precision.roundoff / subject.precision.roundoff, 1.0)
    excess = sizes.excess(error, expected, exact) / scale
    return Ruling(Verdict.IMPRECISE, END_TO_END, excess) if excess > IMPRECISE else None


def _exact_and_real(
    pair: Pair, anchor: Observed, subject: Observed
) -> tuple[Tensor, Tensor] | None:
    if not pair.present(anchor.side, anchor.exact):
        return None
    exact, real = pair.exact(anchor.side, anchor.exact), pair.real(subject.side, subject.plain)
    return (exact, real) if exact.shape == real.shape else None


def _plain_error(pair: Pair, runs: Observed, exact: Tensor) -> Tensor | None:
    real = pair.real(runs.side, runs.plain)
    return sizes.distance(exact, real) if real.shape == exact.shape else None
