"""Guesses at a value on each side where the fault first shows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from closecall.align.names import unwrapped_module
from closecall.shadow.call import plan_for
from closecall.shadow.tape import Step, Tape
from closecall.shrinking import gaps
from closecall.shrinking.bench import ABOVE_NOISE
from closecall.shrinking.healing import only_moves
from closecall.shrinking.joints import Ends, Joint
from closecall.shrinking.program import cone
from closecall.shrinking.twins import Replayed, cut_axis
from closecall.types.finding import Culprit
from closecall.types.precision import is_float

# A pair that lies further from the last agreement than this would not make a short script.
_VALUES_TRIED = 150
_KEEP_ORDER = frozenset({"view", "_unsafe_view", "detach", "alias", "clone", "_to_copy", "expand"})


def is_at(step: Step, culprit: Culprit | None) -> bool:
    if culprit is None or not (culprit.module or culprit.function):
        return True
    if culprit.module:
        module, wanted = map(unwrapped_module, (step.place.module or "", culprit.module))
        return f"{module}.".startswith(f"{wanted}.")
    return step.place.function == culprit.function


class _Suspect(NamedTuple):
    value: int
    # The value that it is a view or a copy of.
    origin: int
    kind: object
    next_ops: set[str]
    steps: int
    at_culprit: bool


class _Guess(NamedTuple):
    elsewhere: bool
    steps: int
    ends: Ends
    # The same for guesses that differ only by views.
    identity: object


def _suspects(joint: Joint, number: int, culprit: Culprit | None) -> Iterator[_Suspect]:
    side, stops = joint.sides[number], joint.stops(number)
    tape = side.tape
    steps, leaves = cone(tape, side.end, stops)
    made = [value for index in steps for value in tape.steps[index].outputs]
    for value in (*leaves, *made[:_VALUES_TRIED]):
        origin = value
        while (index := tape.values[origin].step) is not None and _keeps_all(tape, index):
            origin = tape.steps[index].operands()[0]
        if tape.values[value].step is not None:
            behind = [tape.steps[index] for index in cone(tape, value, stops)[0]]
            kind = side.values[value].shape, is_float(side.values[value])
            there = any(is_at(step, culprit) for step in behind)
            yield _Suspect(value, origin, kind, _next_ops(side, value), len(behind), there)


def _keeps_all(tape: Tape, index: int) -> bool:
    step = tape.steps[index]
    return step.after is None and plan_for(step.op).family in _KEEP_ORDER


def likely_pairs(joint: Joint, culprit: Culprit | None) -> Iterator[tuple[Ends, bool]]:
    """Values of one shape that go on into the same op, and whether the culprit leads to them.

    Those at the culprit come first, and among them those with the fewest steps behind them.
    """
    ours, theirs = (list(_suspects(joint, side, culprit)) for side in (0, 1))
    guesses = [
        _Guess(
            not (a.at_culprit or b.at_culprit),
            a.steps + b.steps,
            Ends(a.value, b.value),
            (a.origin, b.origin),
        )
        for a, b in itertools.product(ours, theirs)
        if a.kind == b.kind and a.next_ops & b.next_ops and a.steps + b.steps
    ]
    guesses += [
        # One chunk stands for all that the same code makes.
        _Guess(not b.at_culprit, 2 * b.steps, ends, (ends.reference, number))
        for b in theirs
        if b.steps
        for number, ends in enumerate(_slices(joint, b.value))
    ]
    distinct: dict[object, _Guess] = {}
    for guess in sorted(guesses, key=lambda guess: guess[:2]):
        distinct.setdefault(guess.identity, guess)
    reference, candidate = (side.values for side in joint.sides)
    for elsewhere, _, ends, _ in distinct.values():
        expected = ends.part_of(reference[ends.reference], candidate)
        if gaps.gap(expected, candidate[ends.candidate]) > joint.index.tolerance * ABOVE_NOISE:
            yield ends, not elsewhere


def _slices(joint: Joint, value: int) -> Iterator[Ends]:
    """For a candidate that works in chunks: the same op and module, at the chunk's own offset."""
    reference, candidate = joint.sides
    step, tensor = candidate.made(value), candidate.values[value]
    leaves = cone(candidate.tape, value, joint.stops(1))[1]
    sources = (joint.sources[1].get(leaf) for leaf in reversed(leaves))
    offsets = dict.fromkeys(source.part[1] for source in sources if source and source.part)
    wholes = reference.made_by.get(step.op, [])
    wholes = [whole for whole in wholes if reference.made(whole).place[:2] == step.place[:2]]
    same_call = [w for w in wholes if reference.made(w).place.call_path == step.place.call_path]
    for whole in same_call or wholes:
        axis = cut_axis(reference.values[whole], tensor)
        if axis is not None:
            room = reference.values[whole].shape[axis] - tensor.shape[axis]
            yield from (Ends(whole, value, (axis, at)) for at in offsets if at <= room)


def _next_ops(side: Replayed, value: int) -> set[str]:
    found = {"result"} if value == side.end else set()
    for step in (side.tape.steps[index] for index in side.readers.get(value, ())):
        if only_moves(step):
            found.update(*(_next_ops(side, output) for output in step.outputs))
        else:
            found.add(plan_for(step.op).family)
    return found
