"""Results without exact values of their own: compiled code, raw kernels, NumPy round trips."""

import math

import torch
from torch import Tensor

from closecall.judge import constants, sizes
from closecall.judge.accuracy import IMPRECISE, as_if, one_rounding
from closecall.judge.asks import CANDIDATE, REFERENCE, Inquiry
from closecall.judge.evidence import Evidence, Ruling, Shakes, until_explained
from closecall.judge.pairs import Pair, is_float
from closecall.model.finding import Verdict
from closecall.model.trace import Shake, Watch

# Without a shadow, a bug shows only above the noise, so the line is drawn close to it: two sound
# implementations seldom differ in error by more than this.
WITHIN_NOISE = 4
# A residual that keeps this much of its direction when the inputs are jittered is not rounding.
_STEADY = 0.7
# No loss of digits explains a result that is off by this share, unless the noise is near it too.
_GROSS = 0.25


def judge_blind(evidence: Evidence, pairs: list[Pair]) -> Inquiry[None]:
    """One side's real values against the other's exact ones."""
    by_anchor: dict[int, list[Pair]] = {}
    for pair in pairs:
        seen = [not evidence.tainted(pair, side) for side in (REFERENCE, CANDIDATE)]
        by_anchor.setdefault(CANDIDATE if seen == [False, True] else REFERENCE, []).append(pair)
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
        if beyond := [pair for pair in pairs if rulings[pair].excess > WITHIN_NOISE]:
            yield from self._probe(beyond)
        for pair in pairs:
            if rulings[pair].verdict is Verdict.ROUNDING and self._anchor.side == CANDIDATE:
                self._check_the_anchor(pair)

    def _shake(self, seed: int) -> Shake:
        return Shake(
            seed=seed,
            rounding=1,
            as_if=as_if(self._anchor, self._subject),
            constants=self._evidence.loose_constants[self._anchor.side],
            opaque=any(self._anchor.tainted),
        )

    def _values(self, pair: Pair) -> tuple[Tensor, Tensor] | None:
        anchor, subject = self._anchor, self._subject
        if not pair.present(anchor.side, anchor.exact):
            return None
        exact, real = pair.exact(anchor.side, anchor.exact), pair.real(subject.side, subject.plain)
        return (exact, real) if exact.shape == real.shape else None

    def _noise(self, pair: Pair, exact: Tensor, gap: Tensor) -> Tensor:
        noise = self._shakes.noise(pair, gap)
        own = pair.real(self._anchor.side, self._anchor.plain)
        if own.shape == exact.shape and not self._anchor.pinned.uncompiled:
            noise = torch.maximum(noise, sizes.finite(sizes.distance(exact, own)))
        if is_float(exact):
            noise = torch.maximum(noise, one_rounding(pair, self._evidence.sides, exact))
        return noise

    def _measure(self, pair: Pair) -> float:
        ruling = self._evidence.rulings[pair] = Ruling(excess=math.inf, blind=True)
        if values := self._values(pair):
            exact, real = values
            gap = sizes.distance(exact, real)
            noise = self._noise(pair, exact, gap)
            ruling.excess = sizes.excess(gap, noise, exact)
            ruling.limit = WITHIN_NOISE * sizes.relative(noise, exact)
        return ruling.excess

    def _probe(self, pairs: list[Pair]) -> Inquiry[None]:
        """Rounding error falls anew when the inputs move a little; other maths stays as it is."""
        anchor, subject = self._anchor, self._subject
        theirs = yield anchor.ask(
            "jittered inputs", watch=Watch.EXACT, jitter=1, fingerprints=False
        )
        ours = yield subject.ask("jittered inputs", watch=Watch.PLAIN, jitter=1)
        for pair in pairs:
            ruling, values = self._evidence.rulings[pair], self._values(pair)
            ruling.verdict = Verdict.DIFFERENT
            if values is None or not is_float(values[0]) or ruling.excess == math.inf:
                continue
            if not (pair.present(anchor.side, theirs) and pair.present(subject.side, ours)):
                continue
            moved = pair.exact(anchor.side, theirs), pair.real(subject.side, ours)
            if any(tensor.shape != values[0].shape for tensor in moved):
                continue
            before, after = (
                sizes.finite(sizes.wide(x) - sizes.wide(r, x)) for x, r in (values, moved)
            )
            steadiness = sizes.ratio(
                float((before * after).sum()), sizes.norm(before) * sizes.norm(after)
            )
            if steadiness < _STEADY and sizes.relative(before.abs(), values[0]) < _GROSS:
                lossy = ruling.excess > IMPRECISE and subject.side == CANDIDATE
                ruling.verdict = Verdict.IMPRECISE if lossy else Verdict.ROUNDING
                ruling.limit *= ruling.excess / WITHIN_NOISE

    def _check_the_anchor(self, pair: Pair) -> None:
        """The candidate's own error has served as the noise, so it may be what is too large."""
        values, own = self._values(pair), pair.real(CANDIDATE, self._anchor.plain)
        if values and is_float(own) and own.shape == values[0].shape:
            exact, theirs = values
            expected = torch.maximum(
                sizes.finite(sizes.distance(exact, theirs)),
                one_rounding(pair, self._evidence.sides, exact),
            )
            scale = max(self._anchor.pinned.roundoff / self._subject.pinned.roundoff, 1.0)
            excess = sizes.excess(sizes.distance(exact, own), expected, exact) / scale
            if excess > IMPRECISE:
                self._evidence.rulings[pair] = Ruling(Verdict.IMPRECISE, excess)
