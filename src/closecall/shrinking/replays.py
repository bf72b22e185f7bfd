"""Both tapes run again, in float64 where that shows the fault, as graphs for the alignment."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from closecall.measure.fingerprints import measure
from closecall.shadow.call import plan_for, widen
from closecall.shadow.tape import Tape, TapeStep
from closecall.shrinking.program import cone, is_dense, replay
from closecall.types.graph import Node, Origin, Place
from closecall.types.precision import is_float, precision_of


@dataclass(frozen=True)
class Replay:
    """The part of a tape that leads to one result."""

    tape: Tape
    end: int
    steps: list[int]
    start: Mapping[int, Tensor]
    values: Mapping[int, Tensor]
    wide: bool

    @functools.cached_property
    def order(self) -> list[int]:
        """The value that each of `nodes` stands for."""
        return list(self.values)

    @functools.cached_property
    def positions(self) -> dict[int, int]:
        return {value: position for position, value in enumerate(self.order)}

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [self._node(value) for value in self.order]

    def _node(self, value: int) -> Node:
        tensor, step = self.values[value], None if value in self.start else self.made(value)
        origin = Origin.CONSTANT
        if step:
            origin = Origin.VIEW if plan_for(step.op).view else Origin.COMPUTED
        measured = measure(tensor, None)
        return Node(
            op=plan_for(step.op).label if step else "input",
            origin=origin,
            place=step.place if step else Place("forward"),
            parents=tuple(self.positions[operand] for operand in step.operands()) if step else (),
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            precision=precision_of(tensor.dtype),
            fingerprint=measured.fingerprint,
            ordering=measured.ordering,
            sample=measured.sample,
            output=step.outputs.index(value) if step else 0,
        )

    @functools.cached_property
    def data(self) -> set[int]:
        """Values that depend on a stored tensor. The rest, such as masks, stay code."""
        found = set(self.start)
        for step in (self.tape.steps[index] for index in self.steps):
            written = [] if step.after is None else self.tape.steps[step.after].operands()
            if not found.isdisjoint([*step.operands(), *written]):
                found.update(step.outputs)
        return found

    def made(self, value: int) -> TapeStep:
        """Only for a value that some step made."""
        return self.tape.steps[self.tape.values[value].step or 0]

    def can_be_input(self, value: int) -> bool:
        """A copy of it must behave as it did: same strides, and no write through another view."""
        held = self.tape.values[value]
        copyable = is_dense(held.real) and (held.owner or not held.overwritten)
        return value in self.start or (value in self.data and copyable)


def run_again(tapes: tuple[Tape, Tape], ends: tuple[int, int], *, wide: bool) -> list[Replay]:
    cones = [cone(tape, end, lambda _: False) for tape, end in zip(tapes, ends, strict=True)]
    stored = [
        {value: tape.values[value].real for value in leaves}
        for tape, (_, leaves) in zip(tapes, cones, strict=True)
    ]
    sides = []
    for side, (steps, _) in enumerate(cones):
        start = stored[side]
        if wide:
            start = {v: widen(_finest(t, stored[1 - side])) for v, t in start.items()}
        values = replay(tapes[side], steps, start, wide=wide)
        sides.append(Replay(tapes[side], ends[side], steps, start, values, wide))
    return sides


def _finest(tensor: Tensor, others: Mapping[int, Tensor]) -> Tensor:
    """The other side's tensor, if this one is a cast of it."""
    for other in others.values():
        finer = is_float(tensor) and is_float(other) and other.itemsize > tensor.itemsize
        if finer and other.shape == tensor.shape and other.to(tensor).equal(tensor):
            return other
    return tensor


def cut_axis(whole: Tensor, part: Tensor) -> int | None:
    """The one axis along which `part` is shorter."""
    if whole.ndim != part.ndim or not part.numel() or not is_float(part):
        return None
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != part.shape[axis]]
    return axes[0] if len(axes) == 1 and whole.shape[axes[0]] > part.shape[axes[0]] else None
