"""Real values that no shadow went along with: compiled code, other runtimes, raw kernels."""

import math

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge import constants
from closecall.judge.accuracy import IMPRECISE, as_if, one_rounding
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Ruling, Shakes, rounding_error, until_explained
from closecall.judge.maths import BLIND
from closecall.judge.probes import WITHIN_NOISE, Prober
from closecall.measure import sizes
from closecall.types.finding import Verdict
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, Perturbation, Watch

# A loss is a long sum, whose roundings the noise model counts as one, with nothing to average over.
_FEW_NUMBERS_ROUNDINGS = 3


def judge_blind(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    """One side's real values against the other's exact ones, whose own error is the noise."""

    def sight(pair: Pair, side: int) -> tuple[bool, bool, bool, bool]:
        shadowed, unsealed = not evidence.tainted(pair, side), not evidence.sides[side].sealed
        return shadowed, unsealed, evidence.watched(pair, side), side == REFERENCE

    by_anchor: dict[int, list[Pair]] = {}
    for pair in pairs:
        anchor = max((REFERENCE, CANDIDATE), key=lambda side: sight(pair, side))
        by_anchor.setdefault(anchor, []).append(pair)
    for side, group in by_anchor.items():
        yield from _Trial(evidence, side).judge(group)


class _Trial:
    def __init__(self, evidence: Evidence, anchor: int) -> None:
        self._evidence = evidence
        self._anchor, self._subject = evidence.sides[anchor], evidence.sides[1 - anchor]
        evidence.loose_constants = constants.loose_constants(evidence.sides, evidence.pairing)
        self._shakes = Shakes(self._anchor, Watch.EXACT, self._shake, "rounding noise")

    def judge(self, pairs: list[Pair]) -> Inquiry[None]:
        rulings = self._evidence.rulings
        if doubtful := [pair for pair in pairs if self._measure(pair) > WITHIN_NOISE]:
            yield from until_explained(doubtful, [self._shakes], self._measure, WITHIN_NOISE)
        prober = Prober(self._evidence, self._anchor, self._subject)
        if beyond := [pair for pair in pairs if rulings[pair].excess > WITHIN_NOISE]:
            yield from prober.classify(beyond)
        if all(rulings[pair].verdict.safe for pair in pairs):
            yield from prober.look_under_the_noise(pairs)
        for pair in pairs:
            if rulings[pair].verdict is Verdict.ROUNDING:
                self._check_the_anchor(pair)
            ruling = rulings[pair]
            exact_maths_agree = not self._evidence.unshadowed(pair)
            unseen = pair.kind is Kind.OUTPUT and ruling.limit > BLIND and not exact_maths_agree
            if ruling.verdict is Verdict.ROUNDING and unseen:
                ruling.verdict = Verdict.INCONCLUSIVE
                ruling.detail = "it is mostly rounding noise, in which a bug could not be seen"

    def _shake(self, seed: int) -> Perturbation:
        return Perturbation(
            seed=seed,
            rounding=1,
            as_if=as_if(self._anchor, self._subject),
            constants=self._evidence.loose_constants[self._anchor.side],
            unshadowed=any(self._anchor.tainted),
        )

    def _values(self, pair: Pair) -> tuple[Tensor, Tensor] | None:
        anchor, subject = self._anchor, self._subject
        if not pair.present(anchor.side, anchor.exact):
            return None
        exact, real = pair.exact(anchor.side, anchor.exact), pair.real(subject.side, subject.plain)
        return (exact, real) if exact.shape == real.shape else None

    def _own_error(self, pair: Pair, exact: Tensor) -> Tensor | None:
        own = pair.real(self._anchor.side, self._anchor.plain)
        return sizes.distance(exact, own) if own.shape == exact.shape else None

    def _measure(self, pair: Pair) -> float:
        ruling = self._evidence.rulings[pair] = Ruling(excess=math.inf, blind=True)
        if values := self._values(pair):
            exact, real = values
            gap, own = sizes.distance(exact, real), self._own_error(pair, exact)
            noise = self._shakes.noise(pair, gap)
            if is_float(exact):
                roundings = _FEW_NUMBERS_ROUNDINGS if exact.numel() < sizes.STEADY_FROM else 1
                floor = roundings * one_rounding(pair, self._evidence.sides, exact)
                noise = torch.maximum(noise, floor)
            if own is not None:
                gap = gap.masked_fill(gap.isinf() & own.isinf(), 0)
                if self._anchor.sealed:
                    # Its real values are as suspect as the other side's, and cannot vouch for them.
                    gap = torch.maximum(gap, own)
                else:
                    noise = torch.maximum(noise, sizes.finite(own))
            ruling.excess = sizes.excess(gap, noise, exact)
            ruling.limit = WITHIN_NOISE * sizes.relative(noise, exact)
        return ruling.excess

    def _check_the_anchor(self, pair: Pair) -> None:
        """Where the candidate's own error has served as the noise, it may be what is too large."""
        values = self._values(pair)
        if self._anchor.side != CANDIDATE or values is None or not is_float(values[0]):
            return
        exact, theirs = values
        if (own := self._own_error(pair, exact)) is None or exact.numel() < sizes.STEADY_FROM:
            return
        floor = one_rounding(pair, self._evidence.sides, exact)
        expected = torch.maximum(sizes.finite(sizes.distance(exact, theirs)), floor)
        if not self._anchor.pinned.flips or self._anchor.sealed:
            error = own
        elif (
            pinned := rounding_error(pair, self._anchor)
        ) is not None and pinned.shape == own.shape:
            error = pinned
        else:
            return
        scale = max(
            self._anchor.pinned.precision.roundoff / self._subject.pinned.precision.roundoff, 1.0
        )
        if (excess := sizes.excess(error, expected, exact) / scale) > IMPRECISE:
            self._evidence.rulings[pair] = Ruling(Verdict.IMPRECISE, excess)
