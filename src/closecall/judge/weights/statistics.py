"""How two arrays differ, for when nothing says what the exact values are."""

import heapq

import numpy as np
from torch import Tensor

from closecall.judge.weights.blocks import doubles, equal_values, pieces
from closecall.judge.weights.casts import spacing
from closecall.judge.weights.pair import Pair
from closecall.judge.weights.places import index_text, where
from closecall.types.finding import Table
from closecall.types.wording import dtype_name, size

_WORST_SHOWN = 5
_ULP_BOUNDS = (0, 1, 4, 16, 256, 65536)
# Differences within this factor of the largest show where the trouble is.
_NEAR_THE_WORST = 16


def array_tables(reference: Tensor, candidate: Tensor) -> tuple[Table, ...]:
    pair, shape = Pair(reference, candidate), tuple(reference.shape)
    counts = np.zeros(len(_ULP_BOUNDS) + 1, int)
    worst: list[tuple[float, int, float, float, float]] = []
    position = above = 0
    for one, other in zip(pieces(reference), pieces(candidate), strict=True):
        old, new = doubles(one).ravel(), doubles(other).ravel()
        gap = np.where(equal_values(old, new), 0.0, np.abs(new - old))
        gap[np.isnan(gap)] = np.inf
        ulps = gap / spacing(old, pair.dtype) if pair.roundoff else gap
        counts += np.bincount(np.searchsorted(_ULP_BOUNDS, ulps), minlength=len(counts))
        above += int(np.count_nonzero(new > old))
        largest = np.argpartition(-gap, min(_WORST_SHOWN, len(gap)) - 1)[:_WORST_SHOWN]
        found = [(gap[at], -position - at, old[at], new[at], ulps[at]) for at in largest if gap[at]]
        worst = heapq.nlargest(_WORST_SHOWN, worst + found)
        position += len(old)
    if not worst:
        return ()
    unit = f"ulp of {dtype_name(pair.dtype)}" if pair.roundoff else "apart"
    labels = ["equal", *(f"up to {bound:,} {unit}" for bound in _ULP_BOUNDS[1:]), "further apart"]
    floor = worst[0][0] / _NEAR_THE_WORST
    place = where(pair, lambda old, new: ~equal_values(old, new) & ~(np.abs(new - old) < floor))
    rows = [
        (label, f"{number:,} of {pair.numel:,}")
        for label, number in zip(labels, counts.tolist(), strict=True)
        if number
    ]
    rows.append(
        ("candidate is higher", f"in {above / (pair.numel - counts[0]):.0%} of those unequal")
    )
    rows.append(("pattern", f"the largest differences lie {place or 'all over the array'}"))
    elements = tuple(
        (index_text(-at, shape), f"{old:.9g}", f"{new:.9g}", size(gap), size(ulps))
        for gap, at, old, new, ulps in worst
    )
    columns = ("index", "reference", "candidate", "difference", "ulps")
    return (
        Table(title="Differences", columns=("measure", "elements"), rows=tuple(rows)),
        Table(title="Worst elements", columns=columns, rows=elements),
    )
