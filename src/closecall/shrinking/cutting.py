"""Cutting two tapes down to the ops between values that agree and a pair that does not."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from closecall.shrinking import assertion
from closecall.shrinking.guesses import likely_pairs
from closecall.shrinking.patching import explains_the_fault
from closecall.shrinking.program import cone
from closecall.shrinking.replays import Replay
from closecall.shrinking.shared import Ends, SharedValues, shared_values
from closecall.shrinking.trials import Trials
from closecall.types.finding import Culprit
from closecall.types.precision import EQUAL_IN_FLOAT64

# Folded weights and float32 kernels agree only to this; more would take small faults for agreement.
_LOOSE = 3e-5
# Values that agree are at least this much closer than the wrong results, as a fault can grow.
_AGREEMENT = 1e-3
# Each costs a replay of a side.
_PAIRS_TRIED = 100


class Cut(NamedTuple):
    shared: SharedValues
    ends: Ends


def cuts(
    sides: list[Replay], culprit: Culprit | None, noise: float, trials: Trials
) -> Iterator[Cut]:
    """From the best to the last resort, which is all that leads to the wrong result."""
    results = Ends(sides[0].end, sides[1].end)
    wrong = assertion.gap(*(side.values[side.end] for side in sides))
    limit = max(min(wrong, 1.0) * _AGREEMENT, noise)
    found: list[Cut] = []
    tolerances = min(limit, EQUAL_IN_FLOAT64), min(limit, _LOOSE)
    for tolerance in tolerances if sides[0].wide else (limit,):
        shared = shared_values(sides, tolerance)
        if not found or shared.agreeing != found[0].shared.agreeing:
            found.append(Cut(shared, _earliest(shared, culprit, trials) or results))
    # Looser agreement is believed only where it cuts much more away.
    if _length(found[-1]) * 2 < _length(found[0]):
        found.reverse()
    yield from found
    if found[0].ends != results:
        yield Cut(found[0].shared, results)
    yield Cut(found[0].shared.stored_only(), results)


def _length(cut: Cut) -> int:
    shared = cut.shared.for_ends(cut.ends)
    sides = enumerate(zip(shared.sides, cut.ends[:2], strict=True))
    return sum(len(cone(side.tape, end, shared.stops(n))[0]) for n, (side, end) in sides)


def _earliest(shared: SharedValues, culprit: Culprit | None, trials: Trials) -> Ends | None:
    pairs = itertools.islice(likely_pairs(shared, culprit), _PAIRS_TRIED)
    in_time = itertools.takewhile(lambda _: trials.has_time(), pairs)
    proven = (
        ends
        for ends, at_culprit in in_time
        if explains_the_fault(shared.aligned, ends, may_recur=at_culprit)
    )
    return next(proven, None)
