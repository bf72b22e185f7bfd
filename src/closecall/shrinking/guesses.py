"""Guesses at the two values in which the fault first shows. `patching` tests them."""

from collections.abc import Iterator
from typing import NamedTuple

from closecall.align.names import unwrapped_module
from closecall.align.structure import base_of
from closecall.judge.accuracy import IMPRECISE
from closecall.shadow.tape import TapeStep
from closecall.shrinking.launches import is_launch
from closecall.shrinking.program import cone
from closecall.shrinking.shared import Ends, SharedValues
from closecall.types.finding import Culprit
from closecall.types.roles import CANDIDATE, REFERENCE

# A value that lies further from the last agreement than this would not make a short script.
_VALUES_TRIED = 150


def is_at(step: TapeStep, culprit: Culprit | None) -> bool:
    if culprit is None or not (culprit.module or culprit.function):
        return True
    if culprit.module:
        module, wanted = map(unwrapped_module, (step.place.module or "", culprit.module))
        return f"{module}.".startswith(f"{wanted}.")
    if is_launch(step.op):
        kernel = str(step.op).split(".")[1].rpartition("_")[0]
        return str(culprit.op).endswith(f" {kernel}")
    return step.place.function == culprit.function


class _Behind(NamedTuple):
    """The steps between a value and those that both sides have."""

    steps: int
    at_culprit: bool


def likely_pairs(shared: SharedValues, culprit: Culprit | None) -> Iterator[tuple[Ends, bool]]:
    """Aligned values that differ, and whether the culprit leads to them.

    Those at the culprit come first, and among them those with the fewest steps behind them.
    """
    reference, candidate = (_early_values(shared, side, culprit) for side in (REFERENCE, CANDIDATE))
    ranks: dict[Ends, tuple[bool, int]] = {}
    for ends in _aligned(shared, list(candidate)):
        if ends.reference in reference and ends.candidate in candidate:
            first, second = reference[ends.reference], candidate[ends.candidate]
            if steps := first.steps + second.steps:
                ranks[ends] = not (first.at_culprit or second.at_culprit), steps
    for value, behind in candidate.items():
        for ends in _slices(shared, value) if behind.steps else ():
            ranks[ends] = not behind.at_culprit, 2 * behind.steps
    tried = set[object]()
    for ends in sorted(ranks, key=ranks.__getitem__):
        if (key := _without_views(shared, ends)) not in tried:
            tried.add(key)
            if shared.aligned.gap(ends) > shared.aligned.tolerance * IMPRECISE:
                yield ends, not ranks[ends][0]


def _early_values(shared: SharedValues, side: int, culprit: Culprit | None) -> dict[int, _Behind]:
    tape, stops = shared.sides[side].tape, shared.stops(side)
    steps, leaves = cone(tape, shared.sides[side].end, stops)
    made = [value for index in steps for value in tape.steps[index].outputs]
    found = {}
    for value in (*leaves, *made[:_VALUES_TRIED]):
        if tape.values[value].step is not None:
            behind = [tape.steps[index] for index in cone(tape, value, stops)[0]]
            found[value] = _Behind(len(behind), any(is_at(step, culprit) for step in behind))
    return found


def _aligned(shared: SharedValues, values: list[int]) -> Iterator[Ends]:
    """Pairs of one shape that play the same part in the programs, or that are nearly equal."""
    reference, candidate = shared.sides
    alignment = shared.aligned.alignment
    pairs = list(alignment.by_structure)
    for position in map(candidate.positions.__getitem__, values):
        if match := alignment.match(position):
            pairs.append((match.node, position))
    for first, second in pairs:
        nodes = reference.nodes[first], candidate.nodes[second]
        if len({(node.shape, node.precision.rounds) for node in nodes}) == 1:
            yield Ends(reference.order[first], candidate.order[second])


def _without_views(shared: SharedValues, ends: Ends) -> object:
    """The same for guesses that differ only by views."""
    first, second = (
        base_of(side.nodes, side.positions[value])
        for side, value in zip(shared.sides, ends[:2], strict=True)
    )
    return (first, ends.part) if ends.part else (first, second)


def _slices(shared: SharedValues, value: int) -> Iterator[Ends]:
    """For a candidate that works in chunks: the same op's whole, at the chunk's own offset."""
    reference, candidate = shared.sides
    leaves = cone(candidate.tape, value, shared.stops(CANDIDATE))[1]
    sources = (shared.sources[CANDIDATE].get(leaf) for leaf in reversed(leaves))
    offsets = dict.fromkeys(source.part[1] for source in sources if source and source.part)
    wholes, call = list(shared.aligned.wholes(value)), candidate.made(value).place.call_path
    same_call = [found for found in wholes if reference.made(found[0]).place.call_path == call]
    guesses = (Ends(w, value, (axis, at)) for w, axis in same_call or wholes for at in offsets)
    return filter(shared.aligned.fits, guesses)
