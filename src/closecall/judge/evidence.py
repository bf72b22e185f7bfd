"""What is known of a comparison. It is a value: each step of the judge returns a new one."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from closecall.align.alignment import Alignment
from closecall.align.results import Pair, Pairing
from closecall.align.weights import Match
from closecall.judge import footprint
from closecall.judge.asks import Traces
from closecall.judge.constants import Loose, find_loose
from closecall.judge.moves import Moves
from closecall.judge.observed import Observed, Sides
from closecall.measure import sizes
from closecall.measure.profiles import Profile, profile
from closecall.types.finding import Verdict, worst_verdict
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Capability, Trace

Source = tuple[int, Trace]
T = TypeVar("T")


class Shadow(IntEnum):
    """How far a side's exact values vouch for one of its real results."""

    # Code without a float64 form lies upstream, so the exact value is unknown.
    MISSING = 0
    # The exact value is known, but a compiler, a fast path or another runtime made the real one.
    REPLAYED = 1
    # Both come from the same ops.
    WATCHED = 2


class Test(NamedTuple):
    """One way to rule on a pair of results."""

    name: str
    # `Moves` are given once a noise source has been perturbed.
    rule: Callable[[Evidence, Pair, Moves | None], Ruling]


@dataclass(frozen=True)
class Ruling:
    """The verdict on one pair."""

    verdict: Verdict
    test: Test | None = None
    # How many times the noise the difference is, in that test.
    excess: float = 0.0
    # The smallest relative difference that would have been seen.
    limit: float = 0.0
    detail: str | None = None
    # For `inconclusive`: what would decide it.
    advice: str | None = None
    # The ruling on the maths, where this one is on the accuracy.
    maths: Ruling | None = None
    # It rests on real values, because a side's exact ones are not to be had.
    real_only: bool = False
    # Only a run in the next wider dtype shows the fault.
    wider: bool = False
    # Only elements far below the tensor's noise differ, which no fingerprint shows.
    small_only: bool = False
    # The shadow followed a flipped near-tie, so it is not the exact function.
    beyond_flip: bool = False

    def but(self, verdict: Verdict, **changes: Any) -> Ruling:
        return dataclasses.replace(self, verdict=verdict, **changes)


@dataclass(frozen=True)
class Evidence:
    pairing: Pairing
    sides: Sides
    rulings: Mapping[Pair, Ruling] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # Unequal state tensors that the candidate's code does not make up for.
    damaged: tuple[Match, ...] = ()
    # For sides that know better than their graphs show which of their values are rounded.
    known_loose: tuple[Loose, Loose] | None = None
    # Measurements depend on traces alone, so all versions of the evidence share them.
    _measured: dict[object, Any] = field(default_factory=dict, repr=False)

    def with_rulings(self, rulings: Mapping[Pair, Ruling]) -> Evidence:
        return dataclasses.replace(self, rulings={**self.rulings, **rulings})

    def with_note(self, note: str) -> Evidence:
        return dataclasses.replace(self, notes=(*self.notes, note))

    def ruled(self, verdict: Verdict) -> list[Pair]:
        return [pair for pair, ruling in self.rulings.items() if ruling.verdict is verdict]

    @property
    def verdict(self) -> Verdict:
        """What the results say. The values behind them can still overturn it."""
        if self.damaged:
            return Verdict.DIFFERENT
        return worst_verdict([Verdict.ROUNDING, *(r.verdict for r in self.rulings.values())])

    @property
    def plain(self) -> Traces:
        return self.sides[REFERENCE].plain, self.sides[CANDIDATE].plain

    def can(self, capability: Capability) -> bool:
        return all(runs.can(capability) for runs in self.sides)

    def accounted_for(self, side: int) -> set[str]:
        """State tensors that are equal, or damaged. Neither get room for a rounding."""
        damaged = {name for match in self.damaged for name in match.sides[side].names}
        return self.pairing.matched(side, settled=True) | damaged

    @cached_property
    def loose(self) -> tuple[Loose, Loose]:
        names = self.accounted_for(REFERENCE), self.accounted_for(CANDIDATE)
        return self.known_loose or find_loose(self.sides, names)

    @property
    def alignment(self) -> Alignment:
        """Of the intermediate values. It is made once for each pair of observed runs."""
        key = "alignment", *((runs.pinned, runs.exact) for runs in self.sides)
        if key not in self._measured:
            reference, candidate = self.sides
            ends = (
                [pair.nodes(r.side, r.exact) for r in self.sides] for pair in self.pairing.pairs
            )
            self._measured[key] = Alignment.of_runs(
                (reference.nodes, candidate.nodes),
                (reference.precision.roundoff, candidate.precision.roundoff),
                [(own[0], other[0]) for own, other in ends if len(own) == len(other) == 1],
            )
        found: Alignment = self._measured[key]
        return found

    def unchanged(self, pair: Pair) -> bool:
        """Whether the two sides' real results have the same bits."""
        reference, candidate = enumerate(self.plain)
        return self._once("bits", pair, reference, candidate, pair.same_bits)

    def repeats_when_observed(self, pair: Pair, side: int) -> bool:
        """Whether the observed run gave the bits that the plain one did."""
        runs = self.sides[side]
        return self._once("bits", pair, (side, runs.plain), (side, runs.unsteered), pair.same_bits)

    def shadow(self, pair: Pair, side: int) -> Shadow:
        runs = self.sides[side]
        if any(runs.unshadowed[node] for node in pair.nodes(side, runs.exact)):
            return Shadow.MISSING
        watched = not runs.other_runtime and self.repeats_when_observed(pair, side)
        return Shadow.WATCHED if watched else Shadow.REPLAYED

    def weaker_shadow(self, pair: Pair) -> Shadow:
        return min(self.shadow(pair, REFERENCE), self.shadow(pair, CANDIDATE))

    def values_profile(self, pair: Pair) -> Profile | None:
        source = REFERENCE, self.sides[REFERENCE].exact
        return self._once("values", pair, source, source, lambda a, _: profile(pair.exact(*a)))

    def gap_profile(self, pair: Pair) -> Profile | None:
        exact = [(runs.side, runs.exact) for runs in self.sides]
        return self._once(
            "gap", pair, exact[0], exact[1], lambda a, b: profile(pair.exact(*a), pair.exact(*b))
        )

    def error_profile(self, pair: Pair, side: int) -> Profile | None:
        real, exact = (side, self.sides[side].pinned), (side, self.sides[side].error_run)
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


def exact_gap(pair: Pair, sides: Sides) -> Tensor | None:
    """The distance between the two sides' exact values. None where the shapes differ."""
    if not all(pair.present(runs.side, runs.exact) for runs in sides):
        return None
    reference, candidate = (pair.exact(runs.side, runs.exact) for runs in sides)
    if reference.shape != candidate.shape:
        return None
    footprint.require_temporaries(reference)
    gap = sizes.distance(reference, candidate)
    reals = [pair.real(runs.side, runs.exact) for runs in sides]
    if reals[0].dtype != reals[1].dtype and all(real.is_floating_point() for real in reals):
        # "The lowest number there is" means the same in every dtype.
        lowest = [(real == torch.finfo(real.dtype).min).to(gap.device) for real in reals]
        gap.masked_fill_(lowest[REFERENCE] & lowest[CANDIDATE], 0)
    return gap


def rounding_error(pair: Pair, runs: Observed) -> Tensor | None:
    """The distance between one side's real and exact values."""
    trace = runs.error_run
    if not (pair.present(runs.side, runs.pinned) and pair.present(runs.side, trace)):
        return None
    real, exact = pair.real(runs.side, runs.pinned), pair.exact(runs.side, trace)
    footprint.require_temporaries(exact)
    return sizes.distance(exact, real) if real.shape == exact.shape else None
