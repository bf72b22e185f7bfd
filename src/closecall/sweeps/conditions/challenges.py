"""The cells that are likeliest to prove a rule wrong."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence

from closecall.sweeps.conditions.axes import LONGEST_COVERED, Axis, Spot, moved
from closecall.sweeps.conditions.rules import Atom, Term, all_hold

# Cells of a term from which each axis is varied in turn.
_ANCHORS = 6
# A periodic test changes all along its axis. The first and last change stand for the rest.
_CHANGES = (0, -1)
# Shorter periods divide these, and are too dense to be mistaken for single values.
_PERIODS = (32, 64)


def halfway(axes: Sequence[Axis], term: Term, outcomes: Mapping[Spot, str]) -> Iterator[Spot]:
    """Bisection: between each threshold and the nearest cell that ran beyond it."""
    for anchor in _anchors(axes, term, outcomes)[:1]:
        for atom, others in _each_atom(term):
            for index in atom.quantity.axes if atom.is_threshold else ():
                line = [s[index] for s in outcomes if moved(s, index, anchor[index]) == anchor]
                for inside, step in _changes(axes, atom, anchor, index):
                    end = len(axes[index]) if step > 0 else -1
                    beyond = [
                        position
                        for position in line
                        if (position - inside) * step > 0
                        and all_hold(others, moved(anchor, index, position))
                    ]
                    far = min([end, *beyond], key=lambda position: abs(position - inside))
                    if abs(far - inside) > 2:
                        start = moved(anchor, index, (inside + far) // 2)
                        yield from _first_within(axes, others, start, index, -step)


def edges(
    axes: Sequence[Axis], term: Term, rivals: Sequence[Term], outcomes: Mapping[Spot, str]
) -> Iterator[Spot]:
    """From cells where the term holds, one axis at a time: to both sides of each of its tests.

    Where one of the rule's other terms, the `rivals`, holds, a cell says nothing about this one.
    """
    for anchor in _anchors(axes, term, outcomes):
        for index, axis in enumerate(axes):
            if not axis.ordered:
                yield from (moved(anchor, index, position) for position in range(len(axis)))
                continue
            for end, step in ((0, 1), (len(axis) - 1, -1)):
                yield from _first_within(axes, term, moved(anchor, index, end), index, step)
            for atom, others in _each_atom(term):
                yield from (moved(anchor, index, position) for position in _echoes(axis, atom))
                for inside, step in _changes(axes, atom, anchor, index):
                    for start, way in ((inside, -step), (inside + step, step)):
                        spot = moved(anchor, index, start)
                        yield from _first_within(axes, others, spot, index, way, rivals)


def _echoes(axis: Axis, atom: Atom) -> Iterator[int]:
    """Values that a rule singles out may be all that has run of a period."""
    if atom.quantity.text == axis.subject and not atom.is_threshold and not atom.quantity.other:
        for value in atom.constant if "in" in atom.sign else (atom.constant,):
            for echo in (value + way * period for period in _PERIODS for way in (1, -1)):
                if echo in axis.values:
                    yield axis.values.index(echo)


def _each_atom(term: Term) -> Iterator[tuple[Atom, Term]]:
    for index, atom in enumerate(term):
        yield atom, (*term[:index], *term[index + 1 :])


def _anchors(axes: Sequence[Axis], term: Term, outcomes: Mapping[Spot, str]) -> list[Spot]:
    """The earliest cells of the term, each on other lines. They stay as further cells run."""
    longest = max(range(len(axes)), key=lambda index: len(axes[index]))
    found: dict[Spot, Spot] = {}
    for spot in outcomes:
        if len(found) < _ANCHORS and all_hold(term, spot):
            found.setdefault(moved(spot, longest, 0), spot)
    return list(found.values())


def _changes(axes: Sequence[Axis], atom: Atom, anchor: Spot, index: int) -> list[tuple[int, int]]:
    """Along one axis: a position where the atom holds, and the step to one where it does not."""
    if index not in atom.quantity.axes:
        return []

    def holds(position: int) -> bool:
        return atom.holds(moved(anchor, index, position))

    found = []
    for low, high in itertools.pairwise(sorted({*axes[index].landmarks, anchor[index]})):
        if (first := holds(low)) != holds(high):
            at = low + bisect.bisect(range(low, high), False, key=lambda p: holds(p) != first)
            found.append((at - 1, 1) if first else (at, -1))
    return list(dict.fromkeys(found[which] for which in _CHANGES)) if found else []


def _first_within(
    axes: Sequence[Axis],
    term: Term,
    start: Spot,
    index: int,
    step: int,
    rivals: Sequence[Term] = (),
) -> Iterator[Spot]:
    """The first cell near `start`, in that direction, where the term holds and no rival does."""
    end = len(axes[index]) if step > 0 else -1
    for position in range(start[index], end, step)[:LONGEST_COVERED]:
        spot = moved(start, index, position)
        if all_hold(term, spot) and not any(all_hold(rival, spot) for rival in rivals):
            yield spot
            return
