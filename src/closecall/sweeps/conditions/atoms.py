"""The tests that a rule may be made of, each with the cells that pass it as bits of an integer."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from closecall.sweeps.conditions.axes import Axis, Spot
from closecall.sweeps.conditions.rules import Atom, Quantity

# Vector widths, tiles and blocks.
_USUAL_PERIODS = tuple(2**power for power in range(1, 13))
_OTHER_PERIODS = (3, 5, 6, 7, 9, 10, 12)
# Up to this many unordered values, every subset is tried.
_SUBSETS_UP_TO = 7
# More values than this are a list of cells, not a rule.
_LONGEST_LIST = 4
# Tests of remainders, of odd remainders and of two axes at once are ever less likely to be meant.
_PERIOD_COST, _ODD_PERIOD_COST, _PAIR_COST = 1.2, 1.45, 1.6

Masked = tuple[Atom, int]


def candidate_atoms(axes: Sequence[Axis], spots: Sequence[Spot], wanted: int) -> list[Masked]:
    """Those that can help to tell the `wanted` cells from the others; one for each set of cells."""
    everything = (1 << len(spots)) - 1
    simplest: dict[int, Atom] = {}
    for atom, mask in _atoms(axes, spots, wanted):
        useful = mask & wanted and mask | wanted != everything
        if useful and (mask not in simplest or atom.cost < simplest[mask].cost):
            simplest[mask] = atom
    return [(atom, mask) for mask, atom in simplest.items()]


def _atoms(axes: Sequence[Axis], spots: Sequence[Spot], wanted: int) -> Iterator[Masked]:
    everything = (1 << len(spots)) - 1
    for index, axis in enumerate(axes):
        at = _masks(operator.itemgetter(index), spots)
        plain = _of_one(axis.subject, index, axis, lambda key: key)
        for group in _groups(axis, at, wanted):
            keys = tuple(axis.keys[position] for position in group)
            atom = Atom(plain, "in", keys) if len(keys) > 1 else Atom(plain, "==", keys[0])
            yield from _both_ways(atom, sum(at[position] for position in group), everything)
        if axis.ordered:
            by_value = {axis.keys[position]: mask for position, mask in at.items()}
            yield from _thresholds(plain, by_value, wanted)
            if axis.whole:
                yield from _remainders(index, axis, by_value, wanted)
    numeric = [index for index, axis in enumerate(axes) if axis.ordered]
    for pair in itertools.combinations(numeric, 2):
        yield from _relations(axes, pair, spots, wanted)


def _groups(axis: Axis, at: dict[int, int], wanted: int) -> Iterator[Sequence[int]]:
    seen = sorted(at)
    yield from ((position,) for position in seen)
    if not axis.ordered and len(seen) <= _SUBSETS_UP_TO:
        for length in range(2, len(seen) - 1):
            yield from itertools.combinations(seen, length)
        return
    longest = _LONGEST_LIST if axis.ordered else max(_LONGEST_LIST, len(seen) // 2)
    for cells in (wanted, ~wanted):
        group = [position for position in seen if at[position] & cells]
        if 1 < len(group) <= longest:
            yield group


def _thresholds(quantity: Quantity, masks: dict[Any, int], wanted: int) -> Iterator[Masked]:
    """Only where a wanted cell lies next to another: no other threshold can be needed."""
    for sign in (">=", "<="):
        passing = 0
        values = sorted(masks, reverse=sign == ">=")
        pending = False
        for value, beyond in itertools.pairwise(values):
            passing |= masks[value]
            pending |= bool(masks[value] & wanted)
            if pending and masks[beyond] & ~wanted:
                yield Atom(quantity, sign, value), passing
                pending = False


def _remainders(index: int, axis: Axis, masks: dict[int, int], wanted: int) -> Iterator[Masked]:
    everything = sum(masks.values())
    periods = {*_USUAL_PERIODS, *_OTHER_PERIODS}
    for cells in (wanted, ~wanted):
        values = [value for value, mask in masks.items() if mask & cells]
        # Any two values lie on some period. Three are evidence of one.
        if len(values) > 2:
            periods.add(math.gcd(*(value - values[0] for value in values)))
    for period in sorted(p for p in periods if 1 < p < axis.values[-1] - axis.values[0]):
        cost = _PERIOD_COST if period in _USUAL_PERIODS else _ODD_PERIOD_COST
        quantity = _of_one(f"{axis.name} % {period}", index, axis, period.__rmod__, cost)
        classes: dict[int, list[int]] = defaultdict(list)
        for value, mask in masks.items():
            classes[value % period].append(mask)
        for remainder, members in sorted(classes.items()):
            if len(members) > 1:
                yield from _both_ways(Atom(quantity, "==", remainder), sum(members), everything)


def _relations(
    axes: Sequence[Axis], pair: tuple[int, int], spots: Sequence[Spot], wanted: int
) -> Iterator[Masked]:
    everything = (1 << len(spots)) - 1

    def of_both(
        text: str, function: Callable[[Any, Any], Any], other: str | None = None
    ) -> Quantity:
        def of(spot: Spot) -> Any:
            return function(one.keys[spot[pair[0]]], two.keys[spot[pair[1]]])

        return Quantity(text, pair, of, _PAIR_COST, other)

    one, two = (axes[index] for index in pair)
    gap = of_both(one.name, operator.sub, two.name)
    tests = [Atom(gap, sign, 0) for sign in (">=", "<=", "==")]
    if one.whole and two.whole and one.values[0] > 0 and two.values[0] > 0:
        product = of_both(f"{one.name} * {two.name}", operator.mul)
        yield from _thresholds(product, _masks(product.of, spots), wanted)
        tests.append(Atom(of_both(f"{one.name} % {two.name}", operator.mod), "==", 0))
        tests.append(Atom(of_both(f"{two.name} % {one.name}", lambda a, b: b % a), "==", 0))
    for atom in tests:
        yield from _both_ways(atom, _masks(atom.holds, spots).get(True, 0), everything)


def _of_one(
    text: str, index: int, axis: Axis, function: Callable[[Any], Any], cost: float = 1.0
) -> Quantity:
    return Quantity(text, (index,), lambda spot: function(axis.keys[spot[index]]), cost)


def _both_ways(atom: Atom, mask: int, everything: int) -> Iterator[Masked]:
    yield atom, mask
    yield atom.negated(), everything & ~mask


def _masks(function: Callable[[Spot], Any], spots: Sequence[Spot]) -> dict[Any, int]:
    masks: dict[Any, int] = defaultdict(int)
    for bit, spot in enumerate(spots):
        masks[function(spot)] |= 1 << bit
    return dict(masks)
