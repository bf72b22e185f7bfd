"""Telling lost digits from other maths without a shadow, by running both sides on other values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.align.weights import Relation
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Inquiry, Observed
from closecall.judge.evidence import Evidence, Ruling
from closecall.measure import sizes
from closecall.types.errors import SideError
from closecall.types.finding import Verdict
from closecall.types.graph import Origin
from closecall.types.precision import FLOAT32, is_float, precision_of
from closecall.types.roles import CANDIDATE
from closecall.types.trace import InputPerturbation, Trace, Watch
from closecall.types.wording import size

# Without a shadow, a bug shows only above the noise, so the line is drawn close to it: two sound
# implementations seldom differ in error by more than this.
WITHIN_NOISE = 4
# A residual that keeps this much of its direction when the inputs are jittered is not rounding.
_STEADY = 0.7
# A kernel may go on rounding to half precision in a wider run; chance must not convict it.
_JITTERS_UNDER_THE_NOISE = 3
# No loss of digits explains a result that is off by this share.
_GROSS = 0.5
# A flipped decision swaps one plausible value for another, and cannot be off by this many times.
_GARBAGE = 4


class _Residual(NamedTuple):
    """One side's real values minus the other's exact ones."""

    values: Tensor
    size: float
    # Its largest element over the largest exact one.
    worst: float
    # Multiples of the other side's own error, and that error's relative size.
    excess: float
    noise: float
    noise_in_roundoffs: float


Residuals = dict[Pair, _Residual]


class Prober:
    def __init__(self, evidence: Evidence, anchor: Observed, subject: Observed) -> None:
        self._evidence, self._anchor, self._subject = evidence, anchor, subject
        pairing = evidence.pairing
        # Changing the weights is fair only if both sides hold the very same ones.
        self._weights = all(match.relation is Relation.EQUAL for match in pairing.matches) and all(
            node.name in pairing.linked(runs.side)
            for runs in evidence.sides
            for node in runs.exact.nodes
            if node.origin is Origin.PARAMETER
        )
        inputs = anchor.plain.inputs.values()
        self._can_move = any(tensor.is_floating_point() for tensor in inputs) or (
            self._weights and bool(anchor.plain.state.parameters)
        )

    def classify(self, pairs: list[Pair]) -> Inquiry[None]:
        """For results beyond the noise. Rounding falls anew when the inputs move; a bug stays."""
        rulings = self._evidence.rulings
        before = self._residuals(pairs, self._anchor.exact, self._subject.plain)
        for pair in pairs:
            rulings[pair].verdict = Verdict.DIFFERENT
        pairs = [pair for pair in before if rulings[pair].excess < math.inf]
        pairs = [pair for pair in pairs if before[pair].worst < _GARBAGE]
        if not self._can_move:
            for pair in pairs:
                if rulings[pair].excess <= IMPRECISE:
                    _undecided(rulings[pair], "it is beyond the noise, and no probe can tell why")
            return
        jittered = yield from self._run(pairs, InputPerturbation(jitter=1, weights=self._weights))
        steady = [pair for pair in pairs if _is_steady(before[pair], jittered.get(pair))]
        for pair in pairs:
            if pair in steady:
                continue
            if rulings[pair].excess > IMPRECISE and jittered[pair].excess <= WITHIN_NOISE:
                _undecided(rulings[pair], "it is far off on these inputs, and right on nearby ones")
            elif before[pair].worst < _GROSS:
                self._only_rounding(rulings[pair])
        yield from self._without_rounding(steady, before)

    def _without_rounding(self, steady: list[Pair], before: Residuals) -> Inquiry[None]:
        """Long sums and rounded weights stay too, but vanish where there is nothing to round."""
        wider = yield from self._run(
            steady if self._can_widen() else [], InputPerturbation(wider=True)
        )
        shrunk = [p for p in wider if wider[p].size < before[p].size / WITHIN_NOISE**2]
        left = [pair for pair in steady if pair in shrunk or pair not in wider]
        whole = yield from self._run(left, InputPerturbation(integers=True, weights=self._weights))
        for pair in left:
            ruling, probed = self._evidence.rulings[pair], whole.get(pair)
            # Whole numbers saturate activations and dwarf an epsilon, which hides a bug as well.
            quiet = (
                probed is not None
                and probed.excess <= WITHIN_NOISE
                and probed.noise_in_roundoffs <= 1
            )
            if ruling.excess > IMPRECISE and (quiet or pair in shrunk):
                self._only_rounding(ruling)
            elif quiet or pair in shrunk:
                _undecided(ruling, "a small steady error: a long sum, or a bug in this dtype alone")

    def look_under_the_noise(self, pairs: list[Pair]) -> Inquiry[None]:
        """Half precision hides small bugs. A kernel that also runs in float32 shows them there."""
        if self._subject.pinned.precision.roundoff <= FLOAT32.roundoff:
            return
        pairs = [pair for pair in pairs if self._evidence.tainted(pair, self._subject.side)]
        if not (pairs and self._can_widen() and self._can_move):
            return
        narrow = self._residuals(pairs, self._anchor.exact, self._subject.plain)
        wider = yield from self._run(pairs, InputPerturbation(wider=True))
        # A kernel that is worse in the wider dtype was not written for it.
        pairs = [
            pair for pair in wider if pair in narrow and wider[pair].size < 2 * narrow[pair].size
        ]
        beyond = [pair for pair in pairs if wider[pair].excess > IMPRECISE]
        steady = beyond
        for seed in range(1, _JITTERS_UNDER_THE_NOISE + 1):
            probe = InputPerturbation(wider=True, jitter=seed, weights=self._weights)
            moved = yield from self._run(steady, probe)
            steady = [p for p in steady if p in moved and _is_steady(wider[p], moved[p])]
        for pair in pairs:
            ruling = self._evidence.rulings[pair]
            if pair not in beyond:
                ruling.limit = min(ruling.limit, IMPRECISE * wider[pair].noise)
            elif pair in steady:
                ruling.verdict, ruling.wider = Verdict.DIFFERENT, True
                ruling.detail = (
                    f"rerun in float32, a steady difference of {size(wider[pair].size)} remains"
                )

    def _only_rounding(self, ruling: Ruling) -> None:
        lossy = ruling.excess > IMPRECISE and self._subject.side == CANDIDATE
        ruling.verdict = Verdict.IMPRECISE if lossy else Verdict.ROUNDING
        ruling.limit *= ruling.excess / WITHIN_NOISE

    def _can_widen(self) -> bool:
        """Compiled code would be compiled again, and another runtime keeps its own weights."""
        sides = self._evidence.sides
        same_dtype = sides[0].pinned.precision == sides[1].pinned.precision
        return self._weights and same_dtype and not any(runs.sealed for runs in sides)

    def _run(self, pairs: list[Pair], probe: InputPerturbation) -> Inquiry[Residuals]:
        if not pairs:
            return {}
        try:
            exact = yield self._anchor.ask(
                "probe", watch=Watch.EXACT, input_perturbation=probe, fingerprints=False
            )
            real = yield self._subject.ask("probe", watch=Watch.PLAIN, input_perturbation=probe)
        except SideError:
            # A kernel need not accept another dtype, nor a model every input.
            return {}
        return self._residuals(pairs, exact, real)

    def _residuals(self, pairs: list[Pair], anchor: Trace, subject: Trace) -> Residuals:
        ours, theirs = self._subject.side, self._anchor.side
        found = {}
        for pair in pairs:
            if not (pair.present(theirs, anchor) and pair.present(ours, subject)):
                continue
            exact, real = pair.exact(theirs, anchor), pair.real(ours, subject)
            own = pair.real(theirs, anchor)
            if exact.shape != real.shape or not (is_float(exact) and is_float(real)):
                continue
            wide = sizes.finite(sizes.wide(exact))
            gap = sizes.distance(exact, real)
            noise = torch.maximum(
                sizes.finite(sizes.distance(exact, own)),
                wide.abs() * precision_of(own.dtype).roundoff / 2,
            )
            if wide.any():
                found[pair] = _Residual(
                    sizes.finite(sizes.wide(real, exact) - wide),
                    sizes.relative(gap, exact),
                    float(gap.max() / wide.abs().max()),
                    sizes.excess(gap, noise, exact),
                    noise_size := sizes.relative(noise, exact),
                    sizes.ratio(noise_size, precision_of(own.dtype).roundoff),
                )
        return found


def _undecided(ruling: Ruling, detail: str) -> None:
    ruling.verdict, ruling.detail = Verdict.INCONCLUSIVE, detail


def _is_steady(before: _Residual, after: _Residual | None) -> bool:
    """As a whole, or where it is largest: the noise of all other rows would hide one wrong row."""
    if after is None or after.values.shape != before.values.shape:
        return True
    overlap = float((before.values * after.values).sum())
    aligned = overlap >= _STEADY * sizes.norm(before.values) * sizes.norm(after.values) > 0
    if aligned and before.values.numel() >= sizes.STEADY_FROM:
        return True
    # A few numbers keep their direction by chance, so they must keep their size too.
    largest = before.values.abs() >= before.values.abs().max() / 2
    then, now = before.values[largest], after.values[largest]
    return sizes.norm(then - now) < (1 - _STEADY) * sizes.norm(then)
