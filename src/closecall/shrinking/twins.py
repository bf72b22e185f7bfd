"""Both tapes run again, in float64 where that shows the fault, and the values that they share."""

import collections
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.shadow.call import plan_for, widen
from closecall.shadow.tape import Step, Tape
from closecall.shrinking import gaps
from closecall.shrinking.program import cone, is_dense, replay
from closecall.types.precision import is_float

# Enough elements to tell two tensors apart, at a cost that does not grow with them.
_SAMPLED = 64
_OFFSETS_TRIED = 8


@dataclass(frozen=True)
class Replayed:
    """The part of a tape that leads to one result."""

    tape: Tape
    end: int
    steps: list[int]
    start: Mapping[int, Tensor]
    values: Mapping[int, Tensor]
    wide: bool

    @functools.cached_property
    def made_by(self) -> dict[object, list[int]]:
        """Op -> the values that it computed."""
        found: dict[object, list[int]] = {}
        for step in (self.tape.steps[index] for index in self.steps):
            if not plan_for(step.op).view:
                found.setdefault(step.op, []).extend(step.outputs)
        return found

    @functools.cached_property
    def readers(self) -> dict[int, list[int]]:
        found = collections.defaultdict(list)
        for index in self.steps:
            for value in self.tape.steps[index].operands():
                found[value].append(index)
        return found

    @functools.cached_property
    def data(self) -> set[int]:
        """Values that depend on a stored tensor. The rest are tables, which code spells best."""
        found = set(self.start)
        for step in (self.tape.steps[index] for index in self.steps):
            written = [] if step.after is None else self.tape.steps[step.after].operands()
            if not found.isdisjoint([*step.operands(), *written]):
                found.update(step.outputs)
        return found

    def made(self, value: int) -> Step:
        """Only for a value that some step made."""
        return self.tape.steps[self.tape.values[value].step or 0]

    def can_be_input(self, value: int) -> bool:
        """A copy of it must behave as it did: same strides, and no write through another view."""
        held = self.tape.values[value]
        return value in self.data and is_dense(held.real) and (held.owner or not held.overwritten)


def run_again(tapes: tuple[Tape, Tape], ends: tuple[int, int], *, wide: bool) -> list[Replayed]:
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
        sides.append(Replayed(tapes[side], ends[side], steps, start, values, wide))
    return sides


def _finest(tensor: Tensor, others: Mapping[int, Tensor]) -> Tensor:
    """The other side's tensor, if this one is a cast of it."""
    for other in others.values():
        finer = is_float(tensor) and is_float(other) and other.itemsize > tensor.itemsize
        if finer and other.shape == tensor.shape and other.to(tensor).equal(tensor):
            return other
    return tensor


class Index:
    """Finds the values of one side that a tensor equals, whatever its shape."""

    def __init__(self, values: Mapping[int, Tensor], tolerance: float) -> None:
        self._values, self.tolerance = values, tolerance
        groups = collections.defaultdict(list)
        for value, tensor in values.items():
            if tensor.numel():
                groups[tensor.numel(), is_float(tensor)].append(value)
        self._groups = {
            key: (members, torch.stack([_sample(values[value]) for value in members]))
            for key, members in groups.items()
        }

    def equal_to(self, tensor: Tensor) -> Iterator[int]:
        if (key := (tensor.numel(), is_float(tensor))) not in self._groups:
            return
        (members, samples), sample = self._groups[key], _sample(tensor)
        near = _near(samples, sample, self.tolerance)
        for position in near.nonzero().flatten().tolist():
            other = self._values[members[position]]
            if gaps.gap(other, tensor.reshape(other.shape)) <= self.tolerance:
                yield members[position]


def _near(samples: Tensor, sample: Tensor, tolerance: float) -> Tensor:
    """Only a sieve, so it errs on the wide side."""
    near: Tensor = (samples - sample).abs().amax(-1) <= tolerance**0.5 * sample.abs().max()
    return near


def _sample(tensor: Tensor) -> Tensor:
    count = tensor.numel()
    positions = torch.linspace(
        0, count - 1, min(count, _SAMPLED), dtype=torch.float64, device="cpu"
    )
    picked = tensor.take(positions.to(tensor.device, torch.int64)).cpu()
    return (picked.abs() if picked.is_complex() else picked).double().nan_to_num().asinh()


def cut_axis(whole: Tensor, part: Tensor) -> int | None:
    """The one axis along which `part` is shorter."""
    if whole.ndim != part.ndim or not part.numel() or not is_float(part):
        return None
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != part.shape[axis]]
    return axes[0] if len(axes) == 1 and whole.shape[axes[0]] > part.shape[axes[0]] else None


def part_of(whole: Tensor, part: Tensor, tolerance: float) -> tuple[int, int] | None:
    """The axis and the offset at which `part` is a slice of `whole`, as a chunk of a batch is."""
    if (axis := cut_axis(whole, part)) is None:
        return None
    length = part.shape[axis]
    rows = whole.movedim(axis, 0)[: whole.shape[axis] - length + 1]
    misses = (rows - part.select(axis, 0).to(rows)).abs().reshape(len(rows), -1).amax(1)
    # Rows can repeat, as embeddings do, so the nearest one need not be the right one.
    for offset in misses.argsort()[:_OFFSETS_TRIED].tolist():
        found = whole.narrow(axis, offset, length)
        if _near(_sample(found), _sample(part), tolerance) and gaps.gap(found, part) <= tolerance:
            return axis, offset
    return None
