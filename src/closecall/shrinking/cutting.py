"""Cutting two tapes down to the ops between values that agree and a pair that does not."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from closecall.shrinking import gaps
from closecall.shrinking.bench import Bench
from closecall.shrinking.healing import heals
from closecall.shrinking.joints import Ends, Joint, shared_values
from closecall.shrinking.pairs import likely_pairs
from closecall.shrinking.program import cone
from closecall.shrinking.twins import Replayed
from closecall.types.finding import Culprit

# In float64, two spellings of the same maths agree to this.
_TIGHT = 1e-10
# Folded weights and float32 kernels agree only to this; more would take small faults for agreement.
_LOOSE = 3e-5
# Values that agree are at least this much closer than the wrong results, as a fault can grow.
_AGREEMENT = 1e-3
# Each costs a replay of a side.
_PAIRS_TRIED = 100


class Cut(NamedTuple):
    joint: Joint
    ends: Ends


def cuts(
    sides: list[Replayed], culprit: Culprit | None, noise: float, bench: Bench
) -> Iterator[Cut]:
    """From the best to the last resort, which is all that leads to the wrong result."""
    results = Ends(sides[0].end, sides[1].end)
    wrong = gaps.gap(*(side.values[side.end] for side in sides))
    limit = max(min(wrong, 1.0) * _AGREEMENT, noise)
    found: list[Cut] = []
    for tolerance in (min(limit, _TIGHT), min(limit, _LOOSE)) if sides[0].wide else (limit,):
        joint = shared_values(sides, tolerance)
        if not found or joint.agreeing != found[0].joint.agreeing:
            found.append(Cut(joint, _earliest(joint, culprit, bench) or results))
    # Looser agreement is believed only where it cuts much more away.
    if _length(found[-1]) * 2 < _length(found[0]):
        found.reverse()
    yield from found
    if found[0].ends != results:
        yield Cut(found[0].joint, results)
    yield Cut(found[0].joint.stored_only(), results)


def _length(cut: Cut) -> int:
    joint = cut.joint.for_ends(cut.ends)
    sides = enumerate(zip(joint.sides, cut.ends[:2], strict=True))
    return sum(len(cone(side.tape, end, joint.stops(n))[0]) for n, (side, end) in sides)


def _earliest(joint: Joint, culprit: Culprit | None, bench: Bench) -> Ends | None:
    pairs = itertools.islice(likely_pairs(joint, culprit), _PAIRS_TRIED)
    in_time = itertools.takewhile(lambda _: bench.has_time(), pairs)
    proven = (ends for ends, at_culprit in in_time if heals(joint, ends, may_recur=at_culprit))
    return next(proven, None)
