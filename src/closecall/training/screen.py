"""Decides which steps go to the judge, because a shadow run of each would be too slow.

It gives no verdict. A step that it lets by is counted in the report as not judged.
"""

import math
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.precision import FLOAT32, precision_of
from closecall.types.trace import Key, Kind

Pairs = Mapping[Key, tuple[Tensor, Tensor]]

# A gap above this share of a tensor always goes to the judge. Float32 noise stays below it, and
# half-precision noise, in which bugs hide, never does.
PLAIN_LIMIT = 5e-5
# The largest of a few hundred gaps from the same rounding is seldom this many times the first ones.
_HEADROOM = 4
# Two sound ways to one value are this many roundings apart at most, if little is summed.
_ROUNDINGS = 32
# Faults that need a warm cache or a second step show among the first steps.
_FIRST_STEPS = 3
# Bounds how long a fault below the plain limit can go unjudged.
_JUDGED_EVERY = 25
# Batches of ever new shapes must not make the memory grow.
_PROGRAMS_KEPT = 1024


class Check(StrEnum):
    JUDGED = "judged"
    EQUAL = "with equal ops and bits"
    SCREENED = "not judged, having the ops, scalars and gaps of a judged step"


class Programs(NamedTuple):
    """Digests of each side's ops and scalars in one step. None where some cannot be seen."""

    reference: bytes | None
    candidate: bytes | None


def largest_gap(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape:
        return math.inf
    return float(sizes.distance(first, second).max()) if first.numel() else 0.0


def within_roundings(first: Tensor, second: Tensor) -> bool:
    if any(tensor.layout is not torch.strided or tensor.is_quantized for tensor in (first, second)):
        return False
    unit = max(precision_of(first.dtype).roundoff, precision_of(second.dtype).roundoff)
    # In half precision, that many roundings would be a tenth of the value.
    allowed = _ROUNDINGS * unit if unit <= FLOAT32.roundoff else 4 * unit
    return largest_gap(first, second) <= allowed * sizes.peak(first)


def all_equal(pairs: Pairs) -> bool:
    return all(same_bits(*pair) for pair in pairs.values())


class Screen:
    def __init__(self, *, thorough: bool) -> None:
        self._thorough = thorough
        self._cleared: dict[Key, float] = {}
        self._vanishing: set[Key] = set()
        self._programs: dict[Programs, None] = {}
        self._judged = 0
        self._since = 0
        # The largest relative gap that could have been let by.
        self.limit = 0.0

    def check(self, pairs: Pairs, programs: Programs) -> Check:
        outputs = (pair[0] for key, pair in pairs.items() if key.kind is Kind.OUTPUT)
        if None in programs or not all(output.isfinite().all() for output in outputs):
            return Check.JUDGED
        if programs.reference == programs.candidate and all_equal(pairs):
            return Check.EQUAL
        due = self._thorough or self._judged < _FIRST_STEPS or self._since + 1 >= _JUDGED_EVERY
        if due or programs not in self._programs or not self._has_usual_gaps(pairs):
            return Check.JUDGED
        self._since += 1
        return Check.SCREENED

    def _has_usual_gaps(self, pairs: Pairs) -> bool:
        limit = 0.0
        for key, gap in self._gaps(pairs):
            unit = min(precision_of(tensor.dtype).roundoff for tensor in pairs[key])
            allowed = min(_HEADROOM * max(self._cleared.get(key, 0.0), unit), PLAIN_LIMIT)
            if not gap <= allowed:
                return False
            # Equal bits leave room for a gap of one rounding.
            limit = max(limit, allowed, unit)
        self.limit = max(self.limit, limit)
        return True

    def learn(self, pairs: Pairs, programs: Programs, noisy: Iterable[Key]) -> None:
        """From a step judged to be rounding. `noisy` results are mostly rounding error."""
        self._vanishing = set(noisy)
        for key, gap in self._gaps(pairs):
            # A larger gap is a flipped near-tie, which says nothing about the next step.
            if gap <= PLAIN_LIMIT:
                self._cleared[key] = max(self._cleared.get(key, 0.0), gap)
        self._programs[programs] = None
        if len(self._programs) > _PROGRAMS_KEPT:
            del self._programs[next(iter(self._programs))]
        self._judged, self._since = self._judged + 1, 0

    def _gaps(self, pairs: Pairs) -> Iterable[tuple[Key, float]]:
        peaks = {key: sizes.peak(pair[0]) for key, pair in pairs.items()}
        # A gradient that is zero in theory has no size of its own to be measured by.
        overall = max((p for key, p in peaks.items() if key.kind is Kind.GRADIENT), default=0.0)
        for key, pair in pairs.items():
            scale = overall if key in self._vanishing else peaks[key]
            yield key, sizes.ratio(largest_gap(*pair), scale)
