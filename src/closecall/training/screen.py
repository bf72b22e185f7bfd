"""Whether a step's plain results leave any doubt. Shadowing every step would be too slow."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import same_bits
from closecall.types.precision import FLOAT32, precision_of
from closecall.types.trace import Key, Kind

Pairs = Mapping[Key, tuple[Tensor, Tensor]]

# No gap above this share of a tensor passes on a plain check. Float32 noise stays below it, and
# half-precision noise, in which bugs hide, never does.
PLAIN_LIMIT = 5e-5
# The largest of a few hundred gaps from the same rounding is seldom this many times the first ones.
_HEADROOM = 4
# Two sound ways to one value are this many roundings apart at most, if little is summed.
_ROUNDINGS = 32
# Faults that need a warm cache or a second step show among the first steps.
_FIRST_STEPS = 3
# Bounds how long a fault below the plain limit can go unseen.
_JUDGED_EVERY = 25
# Batches of ever new shapes must not make the memory grow.
_PATHS_KEPT = 1024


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
    """Passes a step whose gaps are like those that full judgements have found to be rounding."""

    def __init__(self, *, thorough: bool) -> None:
        self._thorough = thorough
        self._cleared: dict[Key, float] = {}
        self._vanishing: set[Key] = set()
        self._paths: dict[int, None] = {}
        self._judged = 0
        self._since = 0
        # The largest relative gap that could have passed.
        self.limit = 0.0

    def passes(self, pairs: Pairs, path: int) -> bool:
        due = self._judged < _FIRST_STEPS or self._since + 1 >= _JUDGED_EVERY
        return not due and path in self._paths and self.is_familiar(pairs)

    def is_familiar(self, pairs: Pairs) -> bool:
        if self._thorough or not self._judged:
            return False
        limit = 0.0
        for key, gap in self._gaps(pairs):
            unit = min(precision_of(tensor.dtype).roundoff for tensor in pairs[key])
            allowed = min(_HEADROOM * max(self._cleared.get(key, 0.0), unit), PLAIN_LIMIT)
            if not gap <= allowed:
                return False
            limit = max(limit, allowed)
        self._since += 1
        self.limit = max(self.limit, limit)
        return True

    def learn(self, pairs: Pairs, path: int, noisy: Iterable[Key]) -> None:
        """From a step judged to be rounding. `noisy` results are mostly rounding error."""
        self._vanishing = set(noisy)
        for key, gap in self._gaps(pairs):
            # A larger gap is a flipped near-tie, which says nothing about the next step.
            if gap <= PLAIN_LIMIT:
                self._cleared[key] = max(self._cleared.get(key, 0.0), gap)
        self._paths[path] = None
        if len(self._paths) > _PATHS_KEPT:
            del self._paths[next(iter(self._paths))]
        self._judged, self._since = self._judged + 1, 0

    def _gaps(self, pairs: Pairs) -> Iterable[tuple[Key, float]]:
        peaks = {key: sizes.peak(pair[0]) for key, pair in pairs.items()}
        # A gradient that is zero in theory has no size of its own to be measured by.
        overall = max((p for key, p in peaks.items() if key.kind is Kind.GRADIENT), default=0.0)
        for key, pair in pairs.items():
            scale = overall if key in self._vanishing else peaks[key]
            yield key, sizes.ratio(largest_gap(*pair), scale)
