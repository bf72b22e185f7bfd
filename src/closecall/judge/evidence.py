"""What has been measured about each pair of results."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from closecall.align.results import Pair, Pairing
from closecall.judge.asks import Inquiry, Observed
from closecall.measure import sizes
from closecall.measure.profiles import Profile, profile
from closecall.types.finding import Culprit, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Perturbation, Trace, Watch

Sides = tuple[Observed, Observed]
Source = tuple[int, Trace]
T = TypeVar("T")

# Pooled over this many shaken runs, even a single number's noise is known to within a factor 2.
_SHAKES = (1, 1, 2, 4)
# Two runs do not understate a noise by this factor, but for one time in ten thousand.
_HOPELESS = 100


@dataclass
class Ruling:
    """The verdict on one pair."""

    verdict: Verdict = Verdict.ROUNDING
    # How many times the noise the difference is, in the test that gave the verdict.
    excess: float = 0.0
    # The smallest relative difference that this test would have seen.
    limit: float = 0.0
    detail: str | None = None
    # The verdict rests on real values alone, because a side's exact ones are not to be had.
    blind: bool = False
    # Only a run in the next wider dtype shows the fault.
    wider: bool = False


@dataclass
class Evidence:
    pairing: Pairing
    sides: Sides
    rulings: dict[Pair, Ruling] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Where a side first fails to repeat itself.
    varying: Culprit | None = None
    # Per side: stored values, by `Node.bits`, and scalars that are known only to their last place.
    loose_constants: tuple[frozenset[int], frozenset[int]] = (frozenset(), frozenset())
    loose_scalars: tuple[frozenset[float], frozenset[float]] = (frozenset(), frozenset())
    _measured: dict[object, Any] = field(default_factory=dict)

    def ruled(self, verdict: Verdict) -> list[Pair]:
        return [pair for pair, ruling in self.rulings.items() if ruling.verdict is verdict]

    @property
    def plain(self) -> tuple[Trace, Trace]:
        return self.sides[REFERENCE].plain, self.sides[CANDIDATE].plain

    def unchanged(self, pair: Pair) -> bool:
        """Whether the two sides' real results have the same bits."""
        return self._once(
            "bits", pair, (REFERENCE, self.plain[0]), (CANDIDATE, self.plain[1]), pair.same_bits
        )

    def watched(self, pair: Pair, side: int) -> bool:
        """Whether the observed run gave the bits that the plain one did."""
        runs = self.sides[side]
        return self._once("bits", pair, (side, runs.plain), (side, runs.unsteered), pair.same_bits)

    def values_profile(self, pair: Pair) -> Profile | None:
        source = REFERENCE, self.sides[REFERENCE].exact
        return self._once("values", pair, source, source, lambda a, _: profile(pair.exact(*a)))

    def gap_profile(self, pair: Pair) -> Profile | None:
        exact = [(runs.side, runs.exact) for runs in self.sides]
        return self._once(
            "gap", pair, exact[0], exact[1], lambda a, b: profile(pair.exact(*a), pair.exact(*b))
        )

    def error_profile(self, pair: Pair, side: int) -> Profile | None:
        real, exact = (side, self.sides[side].pinned), (side, error_run(self.sides[side]))
        return self._once(
            "error", pair, real, exact, lambda a, b: profile(pair.real(*a), pair.exact(*b))
        )

    def _once(
        self,
        what: str,
        pair: Pair,
        first: Source,
        second: Source,
        measure: Callable[[Source, Source], T],
    ) -> T:
        key = what, pair, first, second
        if key not in self._measured:
            present = what == "bits" or (pair.present(*first) and pair.present(*second))
            self._measured[key] = measure(first, second) if present else None
        result: T = self._measured[key]
        return result

    def unshadowed(self, pair: Pair) -> bool:
        return self.tainted(pair, REFERENCE) or self.tainted(pair, CANDIDATE)

    def tainted(self, pair: Pair, side: int) -> bool:
        runs = self.sides[side]
        return any(runs.tainted[node] for node in pair.nodes(side, runs.exact))


def exact_gap(pair: Pair, sides: Sides) -> Tensor | None:
    """None where the shapes differ."""
    if not all(pair.present(runs.side, runs.exact) for runs in sides):
        return None
    ours, theirs = (pair.exact(runs.side, runs.exact) for runs in sides)
    if ours.shape != theirs.shape:
        return None
    gap = sizes.distance(ours, theirs)
    reals = [pair.real(runs.side, runs.exact) for runs in sides]
    if reals[0].dtype != reals[1].dtype and all(real.is_floating_point() for real in reals):
        # "The lowest number there is" means the same in every dtype.
        lowest = [(real == torch.finfo(real.dtype).min).to(gap.device) for real in reals]
        gap.masked_fill_(lowest[REFERENCE] & lowest[CANDIDATE], 0)
    return gap


def error_run(runs: Observed) -> Trace:
    """The run whose shadow shows pure rounding error. A number read into Python carries some."""
    return runs.exact if runs.pinned.reads and not runs.pinned.flips else runs.pinned


def rounding_error(pair: Pair, runs: Observed) -> Tensor | None:
    trace = error_run(runs)
    if not (pair.present(runs.side, runs.pinned) and pair.present(runs.side, trace)):
        return None
    real, exact = pair.real(runs.side, runs.pinned), pair.exact(runs.side, trace)
    return sizes.distance(exact, real) if real.shape == exact.shape else None


class Shakes:
    """Shaken runs of one side, pooled. More are made only while there is doubt."""

    def __init__(
        self,
        runs: Observed,
        watch: Watch,
        perturbation: Callable[[int], Perturbation],
        purpose: str,
    ) -> None:
        self._runs, self._watch, self._shake, self._purpose = runs, watch, perturbation, purpose
        self._spreads: dict[Pair, sizes.Spread] = {}
        self._made = 0
        self._base = runs.exact if watch is Watch.EXACT else runs.pinned

    def add(self, pairs: Iterable[Pair], count: int) -> Inquiry[None]:
        runs = self._runs
        if self._watch is Watch.PINNED and self._base.followed:
            # Shaken runs keep the real side of every near-tie, and so must what they move from.
            self._base = yield runs.ask(self._purpose, watch=Watch.PINNED, fingerprints=False)
        base = self._base
        for _ in range(count):
            self._made += 1
            perturbation = self._shake(2 * self._made + runs.side)
            trace = yield runs.ask(
                self._purpose,
                watch=self._watch,
                perturbation=perturbation,
                fingerprints=perturbation.unshadowed,
            )
            for pair in pairs:
                if pair.present(runs.side, base) and pair.present(runs.side, trace):
                    still, moved = pair.exact(runs.side, base), pair.exact(runs.side, trace)
                    if still.shape == moved.shape:
                        self._spreads.setdefault(pair, sizes.Spread()).add(
                            sizes.distance(still, moved)
                        )

    def settled(self, pair: Pair, overshoot: float) -> bool:
        """Whether more runs could not explain a difference that is this far over its limit."""
        if self._watch is Watch.EXACT and self._runs.decides:
            # The next run may be the one in which a near-tie flips.
            return False
        return self._made > 1 and overshoot > _HOPELESS

    def noise(self, pair: Pair, like: Tensor) -> Tensor:
        size = self._spreads[pair].size() if pair in self._spreads else None
        return (
            torch.zeros_like(like)
            if size is None or size.shape != like.shape
            else size.to(like.device)
        )


def until_explained(
    pairs: list[Pair], shakes: list[Shakes], measure: Callable[[Pair], float], allowed: float
) -> Inquiry[dict[Pair, float]]:
    """Each pair's excess over the pooled noise. Stops early when no more runs can matter."""
    excesses: dict[Pair, float] = {}
    for count in _SHAKES:
        for side in shakes:
            yield from side.add(pairs, count)
        excesses |= {pair: measure(pair) for pair in pairs}
        pairs = [pair for pair in pairs if excesses[pair] > allowed]
        if all(side.settled(pair, excesses[pair] / allowed) for pair in pairs for side in shakes):
            break
    return excesses
