"""Making one snippet of two cuts, with a single input for each value that both sides have."""

import collections
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from closecall.shadow.tape import Ref, TapeStep
from closecall.shrinking.program import Program, Unshrinkable, cone, reshapes
from closecall.shrinking.shared import Ends, SharedValues, Source
from closecall.shrinking.snippet import Snippet, input_name
from closecall.types.graph import Place

# A value that only one side reads is computed in the script if that takes no more steps than this.
_WORTH_SPELLING = 12
# Values on a tape count up from 0 and inputs down from -1; steps added here count down from this.
_FRESH = -(2**40)
_NOWHERE = Place("forward")

aten = torch.ops.aten


def assemble(shared: SharedValues, ends: Ends, *, wide: bool) -> Snippet:
    shared = shared.for_ends(ends)
    cones = _balanced(shared, ends[:2])
    inputs: dict[str, Tensor] = {}
    names: dict[tuple[int, int], str] = {}
    programs = []
    for number, (side, (steps, leaves)) in enumerate(zip(shared.sides, cones, strict=True)):
        given, adapters = {}, list[TapeStep]()
        for leaf in leaves:
            held = side.tape.values[leaf]
            source = shared.sources[number].get(leaf)
            if held.unrecorded and not source:
                raise Unshrinkable(
                    f"the wrong result comes through {held.unrecorded}, which no op of torch "
                    "records; wrap that code in torch.library.custom_op"
                )
            owner, value = (0, source.value) if source else (number, leaf)
            original = shared.sides[owner].tape.values[value]
            if (owner, value) not in names:
                names[owner, value] = input_name(original.name, inputs)
                # From the float64 replay, inputs that are computed from each other stay in step.
                tensor = shared.sides[owner].values[value] if wide else original.real
                inputs[names[owner, value]] = tensor.clone()
            adapters += _adapters(leaf, held.real, original.real, source)
            given[-1 - leaf] = names[owner, value]
        own = tuple(side.tape.steps[index] for index in steps)
        programs.append(Program(given, (*adapters, *own), ends[:2][number]))
    if ends.part:
        length = shared.sides[1].values[ends.candidate].shape[ends.part[0]]
        last = _slice(ends.reference, _FRESH, *ends.part, length)
        programs[0] = Program(programs[0].inputs, (*programs[0].steps, last), _FRESH)
    inputs |= _as_they_are_used(inputs, programs)
    snippet = Snippet(inputs=inputs, programs=tuple(programs), unrelated=_unrelated(shared, names))
    return snippet.in_float64() if wide else snippet


def _as_they_are_used(inputs: Mapping[str, Tensor], programs: list[Program]) -> dict[str, Tensor]:
    """An input that every side reshapes alike takes that shape, so that its axes can be cut."""
    shapes: dict[str, set[Any]] = collections.defaultdict(set)
    for program in programs:
        for value, name in program.inputs.items():
            shapes[name] |= _shapes_taken(program, value)
    return {
        name: inputs[name].reshape(*found)
        for name, found in shapes.items()
        if len(found) == 1 and inputs[name].is_contiguous() and None not in found
    }


def _shapes_taken(program: Program, value: int) -> set[tuple[int, ...] | None]:
    """None where the value is read other than through a reshape."""
    found: set[tuple[int, ...] | None] = set()
    for step in (step for step in program.steps if value in step.operands()):
        if reshapes(step):
            onward = _shapes_taken(program, step.outputs[0])
            found |= {tuple(step.args[1]) if taken is None else taken for taken in onward or {None}}
        else:
            found.add(None)
    return found


def _slice(whole: int, part: int, axis: int, offset: int, length: int) -> TapeStep:
    args = Ref(whole), axis, offset, offset + length
    return TapeStep(aten.slice.Tensor, args, {}, (part,), _NOWHERE)


def _adapters(leaf: int, wanted: Tensor, given: Tensor, source: Source | None) -> list[TapeStep]:
    """From the shared input to this side's form of it. Steps that change nothing go later."""
    same_type = (wanted.dtype, wanted.device) == (given.dtype, given.device)
    shaped = leaf if same_type else _FRESH - 1 - leaf
    if source and source.part:
        first = _slice(-1 - leaf, shaped, *source.part, wanted.shape[source.part[0]])
    else:
        args = Ref(-1 - leaf), list(wanted.shape)
        first = TapeStep(aten.view.default, args, {}, (shaped,), _NOWHERE)
    cast = {"dtype": wanted.dtype, "device": wanted.device}
    second = TapeStep(aten._to_copy.default, (Ref(shaped),), cast, (leaf,), _NOWHERE)
    return [first] if same_type else [first, second]


def _balanced(shared: SharedValues, ends: tuple[int, int]) -> list[tuple[list[int], list[int]]]:
    """Goes back from inputs that only one side reads to inputs that both read, if that is near."""
    opened = set[int](), set[int]()

    def cones() -> list[tuple[list[int], list[int]]]:
        return [
            cone(side.tape, end, (sources.keys() - passed).__contains__)
            for side, end, sources, passed in zip(
                shared.sides, ends, shared.sources, opened, strict=True
            )
        ]

    def elements(found: list[tuple[list[int], list[int]]]) -> int:
        sizes = {
            sources[leaf].value if leaf in sources else -1 - leaf: side.values[leaf].numel()
            for side, sources, (_, leaves) in zip(shared.sides, shared.sources, found, strict=True)
            for leaf in leaves
        }
        return sum(sizes.values())

    first = now = cones()
    while sum(len(a[0]) - len(b[0]) for a, b in zip(now, first, strict=True)) <= _WORTH_SPELLING:
        read = [
            {sources[leaf].value: leaf for leaf in leaves if leaf in sources}
            for sources, (_, leaves) in zip(shared.sources, now, strict=True)
        ]
        lone = [
            (source, side, leaf)
            for side in (0, 1)
            for source, leaf in read[side].items()
            if source not in read[1 - side] and leaf not in shared.sides[side].start
        ]
        if not lone:
            return now if elements(now) <= elements(first) else first
        _, side, leaf = max(lone)
        opened[side].add(leaf)
        now = cones()
    return first


def _unrelated(shared: SharedValues, inputs: Mapping[tuple[int, int], str]) -> bool:
    """A saved mean and the tensor that it is the mean of cannot be changed apart."""
    if any(side.tape.reads for side in shared.sides):
        return False
    reference = shared.sides[0]
    values = [value for side, value in inputs if side == 0]
    behind = (cone(reference.tape, value, lambda _: False)[0] for value in values)
    read = {v for steps in behind for i in steps for v in reference.tape.steps[i].operands()}
    return read.isdisjoint(values)
