"""One side's real values minus the other's exact ones, on the given inputs or on perturbed ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.align.weights import Relation
from closecall.judge.asks import Inquiry
from closecall.judge.end_to_end import anchor_and_subject
from closecall.judge.evidence import Evidence
from closecall.measure import sizes
from closecall.types.errors import SideError
from closecall.types.graph import Origin
from closecall.types.precision import is_float, precision_of
from closecall.types.trace import Capability, InputPerturbation, Trace, Watch

# A residual that keeps this much of its direction when the inputs move is not rounding.
_STEADY = 0.7


class Residual(NamedTuple):
    values: Tensor
    # Its RMS over the exact values', and its largest element over the largest exact one.
    size: float
    worst: float
    # Multiples of the anchor's own error, and that error's relative size.
    excess: float
    noise: float
    noise_in_roundoffs: float

    def stays_in(self, after: "Residual") -> bool:
        """As a whole, or where it is largest: the noise of other rows would hide one wrong row."""
        if after.values.shape != self.values.shape:
            return True
        overlap = float((self.values * after.values).sum())
        aligned = overlap >= _STEADY * sizes.norm(self.values) * sizes.norm(after.values) > 0
        if aligned and self.values.numel() >= sizes.STEADY_FROM:
            return True
        # A few numbers keep their direction by chance, so they must keep their size too.
        largest = self.values.abs() >= self.values.abs().max() / 2
        then, now = self.values[largest], after.values[largest]
        return sizes.norm(then - now) < (1 - _STEADY) * sizes.norm(then)


class Residuals:
    """For pairs that have the same anchor as `example`."""

    def __init__(self, evidence: Evidence, example: Pair) -> None:
        self.anchor, self.subject = anchor_and_subject(evidence, example)
        pairing = evidence.pairing
        # Changing the weights is fair only if both sides hold the very same ones.
        self._weights = all(match.relation is Relation.EQUAL for match in pairing.matches) and all(
            {node.name for node in runs.exact.nodes if node.origin is Origin.PARAMETER}
            <= pairing.matched(runs.side)
            for runs in evidence.sides
        )
        plain = self.anchor.plain
        self.can_move = any(tensor.is_floating_point() for tensor in plain.inputs.values()) or (
            self._weights and bool(plain.state.parameters)
        )
        self.can_widen = (
            self._weights
            and evidence.can(Capability.WIDER_DTYPE)
            and self.anchor.precision == self.subject.precision
            # Compiled code would be compiled again, and another runtime keeps its own weights.
            and not (self.anchor.replayed or self.subject.replayed)
        )

    def as_given(self, pairs: list[Pair]) -> dict[Pair, Residual]:
        return self._between(pairs, self.anchor.exact, self.subject.plain)

    def on(
        self,
        pairs: list[Pair],
        *,
        jitter: int | None = None,
        integers: bool = False,
        wider: bool = False,
    ) -> Inquiry[dict[Pair, Residual]]:
        """Empty if a side refuses: a kernel need not take another dtype, nor a model any input."""
        if not pairs:
            return {}
        weights = self._weights and (integers or jitter is not None)
        change = InputPerturbation(jitter=jitter, integers=integers, wider=wider, weights=weights)
        try:
            exact = yield self.anchor.ask(
                "other inputs", watch=Watch.EXACT, input_perturbation=change, fingerprints=False
            )
            real = yield self.subject.ask("other inputs", input_perturbation=change)
        except SideError:
            return {}
        return self._between(pairs, exact, real)

    def _between(self, pairs: list[Pair], anchor: Trace, subject: Trace) -> dict[Pair, Residual]:
        anchored, tested = (self.anchor.side, anchor), (self.subject.side, subject)
        found = {}
        for pair in pairs:
            if not (pair.present(*anchored) and pair.present(*tested)):
                continue
            exact, real, own = pair.exact(*anchored), pair.real(*tested), pair.real(*anchored)
            if exact.shape != real.shape or not (is_float(exact) and is_float(real)):
                continue
            wide, roundoff = sizes.finite(sizes.wide(exact)), precision_of(own.dtype).roundoff
            gap = sizes.distance(exact, real)
            noise = sizes.finite(sizes.distance(exact, own))
            noise = torch.maximum(noise, wide.abs() * roundoff / 2)
            if wide.any():
                found[pair] = Residual(
                    sizes.finite(sizes.wide(real, exact) - wide),
                    sizes.relative(gap, exact),
                    float(gap.max() / wide.abs().max()),
                    sizes.excess(gap, noise, exact),
                    noise_size := sizes.relative(noise, exact),
                    sizes.ratio(noise_size, roundoff),
                )
        return found
