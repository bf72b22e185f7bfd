"""How far the results move when one source of noise is perturbed in the shadow."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.judge.asks import Inquiry
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.types.trace import Perturbation, Trace, Watch

# Runs are added in these batches. After 8, even a single number's noise is known to a factor 2.
BATCHES = (1, 1, 2, 4)
# Two runs do not understate a noise by this factor, but for one time in ten thousand.
_HOPELESS = 100


class Rerun(NamedTuple):
    """How to run one side again. Each run gets a seed of its own."""

    runs: Observed
    watch: Watch
    perturbation: Perturbation


class Moves:
    """Perturbed runs of one side or both, pooled."""

    def __init__(self, reruns: Sequence[Rerun], harmless: float, purpose: str) -> None:
        # A difference of up to this many moves is put down to the noise.
        self.harmless = harmless
        self._reruns, self._purpose, self._made = reruns, purpose, 0
        self._bases: dict[int, Trace] = {}
        self._spreads: dict[tuple[int, Pair], sizes.Spread] = {}
        self._resized: dict[tuple[int, Pair], int] = {}

    def add(self, pairs: Sequence[Pair], count: int) -> Inquiry[None]:
        for runs, watch, perturbation in self._reruns:
            if runs.side not in self._bases:
                self._bases[runs.side] = yield from self._base(runs, watch)
            for number in range(self._made + 1, self._made + count + 1):
                trace = yield runs.ask(
                    self._purpose,
                    watch=watch,
                    perturbation=dataclasses.replace(perturbation, seed=2 * number + runs.side),
                    fingerprints=perturbation.unshadowed,
                )
                self._pool(runs.side, pairs, trace)
        self._made += count

    def of(self, side: int, pair: Pair, like: Tensor) -> Tensor:
        """Element by element; zero for a side that was not perturbed."""
        spread = self._spreads.get((side, pair))
        size = spread.size() if spread else None
        if size is None or size.shape != like.shape:
            return torch.zeros_like(like)
        return size.to(like.device)

    def resized(self, side: int, pair: Pair) -> int:
        """The most elements that a flipped decision has added to a result, or taken from it."""
        return self._resized.get((side, pair), 0)

    def cannot_explain(self, excesses: Iterable[float]) -> bool:
        """Whether differences of so many moves are beyond what more runs could change."""
        # Following exact decisions, the next run may be the one in which a near-tie flips.
        may_flip = any(
            watch is Watch.EXACT and runs.pinned.decides for runs, watch, _ in self._reruns
        )
        return all(
            not may_flip and self._made > 1 and excess > _HOPELESS * self.harmless
            for excess in excesses
        )

    def _base(self, runs: Observed, watch: Watch) -> Inquiry[Trace]:
        if watch is Watch.EXACT:
            return runs.exact
        if not runs.pinned.followed:
            return runs.pinned
        # Perturbed runs keep the real side of every near-tie, and so must what they move from.
        return (yield runs.ask(self._purpose, watch=Watch.PINNED, fingerprints=False))

    def _pool(self, side: int, pairs: Sequence[Pair], trace: Trace) -> None:
        base = self._bases[side]
        for pair in pairs:
            if not (pair.present(side, base) and pair.present(side, trace)):
                continue
            still, moved = pair.exact(side, base), pair.exact(side, trace)
            if still.shape == moved.shape:
                spread = self._spreads.setdefault((side, pair), sizes.Spread())
                spread.add(sizes.distance(still, moved))
            else:
                change = abs(still.numel() - moved.numel())
                self._resized[side, pair] = max(self.resized(side, pair), change)
