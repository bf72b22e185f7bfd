"""Counting the distinct results of repeated runs, in memory that does not grow with the runs."""

import dataclasses
import math
from collections import Counter, defaultdict

from closecall.judge.asks import Ask, Inquiry
from closecall.measure import sizes
from closecall.types.bits import digest
from closecall.types.coverage import Gap
from closecall.types.ranks import result_of
from closecall.types.trace import Key, Result, RunRequest, Side, Trace


class Tally:
    def __init__(self, first: Trace) -> None:
        self.first = first
        # How often each whole set of results came up.
        self.outcomes: Counter[object] = Counter()
        # The largest distance from the first run, relative to its values.
        self.spread: dict[Key, float] = {}
        self._digests: dict[Key, set[bytes]] = defaultdict(set)
        self._farthest: dict[Key, Result] = {}
        self._unlike: Trace | None = None
        # Those of every run: a compiler can give up at a later one.
        self.gaps: dict[Gap, None] = {}
        self.add(first)

    @property
    def runs(self) -> int:
        return self.outcomes.total()

    @property
    def varies(self) -> bool:
        return len(self.outcomes) > 1

    @property
    def settles(self) -> bool:
        """The first run stands alone, and several later ones agree."""
        counts = list(self.outcomes.values())
        return len(counts) == 2 and counts[0] == 1 < counts[1]

    def distinct(self, key: Key) -> int:
        return len(self._digests[key])

    def add(self, trace: Trace) -> None:
        self.gaps |= dict.fromkeys(trace.gaps)
        results = {key: result_of(trace, key) for key in (*self.first.results, *trace.results)}
        digests = {key: digest(result.real) for key, result in trace.results.items()}
        self.outcomes[frozenset(digests.items()), tuple(trace.labels.items())] += 1
        if trace.labels != self.first.labels:
            self._unlike = trace
        for key, result in results.items():
            original = result_of(self.first, key)
            if result is None or original is None:
                self._unlike = trace
                continue
            seen = digests.get(key) or digest(result.real)
            if trace is not self.first and not self._digests[key]:
                self._digests[key].add(digest(original.real))
            if seen not in self._digests[key] and trace is not self.first:
                spread = _distance(original, result)
                if spread >= self.spread.get(key, 0.0):
                    self.spread[key], self._farthest[key] = spread, result
            self._digests[key].add(seen)

    def farthest(self) -> Trace:
        """Each result from the run in which it was farthest off, so that no bad run can hide."""
        merged = dataclasses.replace(self.first, results=self.first.results | self._farthest)
        return self._unlike or merged


def repeat(
    side: Side, request: RunRequest, runs: int, purpose: str, *, stop_early: bool = False
) -> Inquiry[Tally]:
    """`stop_early` stops at the first run that differs."""
    tally = Tally((yield Ask(side, request, f"the side ({purpose} 1 of {runs})")))
    while tally.runs < runs and not (stop_early and tally.varies):
        tally.add((yield Ask(side, request, f"the side ({purpose} {tally.runs + 1} of {runs})")))
    return tally


def _distance(first: Result, second: Result) -> float:
    if first.real.shape != second.real.shape:
        return math.inf
    return sizes.relative(sizes.distance(first.real, second.real), first.real)
