"""Shorter axes. A smaller piece is kept only if it shows the same fault, not just any gap."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow.call import plan_for
from closecall.shadow.custom_ops import definition
from closecall.shadow.tape import Step
from closecall.shrinking import gaps
from closecall.shrinking.bench import Bench, Outcome, arithmetic
from closecall.shrinking.piece import Piece
from closecall.shrinking.program import Program, advance, memory_order, reshapes
from closecall.types.precision import is_float

# Plain values often show a fault more clearly, so it may grow more than it may fade.
_FADE, _LEAP = 10, 1000
# Kernels that expect a checked call, and crash the process on another. The first kind gets only
# cuts of all axes of one length. The second, like C++ custom ops, may be told sizes by number.
_TRUSTS_SHAPES = re.compile(r"backward|^native_|^_(?!to_copy|unsafe_view|softmax|log_softmax)")
_TRUSTS_SIZES = re.compile(r"mkldnn|cudnn|miopen|nnpack|thnn|rnn|_fwd|multi_head|embedding_bag")
_SIZE_ARGUMENTS = frozenset({"size", "shape", "input_sizes", "normalized_shape", "bias_sizes"})


class _Window(NamedTuple):
    # Input name and axis.
    axes: frozenset[tuple[str, int]]
    size: int
    start: int
    length: int


def smaller(outcome: Outcome, bench: Bench) -> Outcome:
    tried = set[object]()
    while True:
        for window in _windows(outcome):
            if (key := window[:1] + window[2:]) in tried:
                continue
            if not bench.has_time():
                return outcome
            tried.add(key)
            if found := _attempt(outcome, window, bench):
                outcome = found
                break
        else:
            return outcome


def _windows(outcome: Outcome) -> Iterator[_Window]:
    piece = outcome.piece
    ops = {step.op for program in piece.programs for step in program.steps}
    custom = [op for op in ops if not plan_for(op).builtin]
    families = [plan_for(op).family for op in ops]
    trusting = bool(custom) or any(map(_TRUSTS_SHAPES.search, families))
    indexed = not all(map(is_float, piece.inputs.values()))
    if (
        any(definition(op) is None for op in custom)
        or any(map(_TRUSTS_SIZES.search, families))
        or (
            indexed and any("backward" in family or "unsafe_index" in family for family in families)
        )
    ):
        return
    worst = torch.unravel_index(
        gaps.differences(outcome.expected, outcome.actual).argmax(), outcome.expected.shape or (1,)
    )
    sizes = {n for tensor in piece.inputs.values() for n in tensor.shape if n > 1}
    for size in sorted(sizes, reverse=True):
        axes = [
            (name, axis)
            for name, tensor in piece.inputs.items()
            for axis, n in enumerate(tensor.shape)
            if n == size
        ]
        groups = [frozenset(axes)]
        if not (trusting or piece.runner):
            # Unrelated axes can have one length by chance.
            groups += [frozenset(a for a in axes if a[1] == axis) for _, axis in axes]
            groups += [frozenset(a for a in axes if a[1] == piece.inputs[a[0]].ndim - 1)]
            groups += [frozenset([one]) for one in axes]
        near = [int(i) for i, n in zip(worst, outcome.expected.shape, strict=False) if n == size]
        for group in filter(None, dict.fromkeys(groups)):
            for length in sorted({n for n in (1, 2, 4, size // 4, size // 2) if 0 < n < size}):
                # A compile takes seconds, so each length gets one try.
                starts = [min(i, size - length) for i in near] + [0]
                for start in dict.fromkeys(starts[:1] if piece.runner else starts):
                    yield _Window(group, size, start, length)


def _attempt(outcome: Outcome, window: _Window, bench: Bench) -> Outcome | None:
    piece = outcome.piece
    resized = _resized(piece, window)
    found = resized and bench.run(resized)
    if not found or not found.fails or not keeps_size(found, outcome):
        return None
    if piece.alike or _is_corner_of(found, outcome, window):
        return found
    if not piece.free:
        return None
    # Dropping terms of a sum is the same as setting them to zero.
    padded = bench.run(piece.with_inputs(_zeroed_outside(piece, window)))
    return found if padded and _is_corner_of(found, padded, window) else None


def keeps_size(found: Outcome, earlier: Outcome) -> bool:
    """A gap that fades is on its way to noise. One that leaps, or a new NaN, is another failure."""
    finite = [
        bool(o.expected.isfinite().all() & o.actual.isfinite().all()) for o in (found, earlier)
    ]
    now, before = min(found.gap, 1.0), min(earlier.gap, 1.0)
    return before / _FADE <= now <= before * _LEAP and finite[0] >= finite[1]


def _is_corner_of(small: Outcome, large: Outcome, window: _Window) -> bool:
    for part, whole in ((small.expected, large.expected), (small.actual, large.actual)):
        if part.ndim != whole.ndim or any(map(int.__gt__, part.shape, whole.shape)):
            return False
        for axis, (short, long) in enumerate(zip(part.shape, whole.shape, strict=True)):
            start = min(window.start * long // window.size, long - short)
            whole = whole.narrow(axis, start, short)
        if gaps.gap(whole, part) > small.tolerance / 2:
            return False
    return True


def _narrowed(name: str, tensor: Tensor, window: _Window) -> Tensor:
    for axis in (axis for owner, axis in window.axes if owner == name):
        tensor = tensor.narrow(axis, window.start, window.length)
    return tensor


def _zeroed_outside(piece: Piece, window: _Window) -> dict[str, Tensor]:
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in piece.inputs.items()}
    for name, tensor in piece.inputs.items():
        _narrowed(name, zeroed[name], window).copy_(_narrowed(name, tensor, window))
    return zeroed


def _resized(piece: Piece, window: _Window) -> Piece | None:
    inputs = {}
    for name, tensor in piece.inputs.items():
        order = memory_order(tensor)
        part = _narrowed(name, tensor, window).permute(order).contiguous()
        inputs[name] = part.permute([order.index(axis) for axis in range(part.ndim)])
        if piece.alike and tensor.dtype is torch.int64 and tensor.numel():
            # Indices into the axis that is being cut.
            fits = window.length <= int(tensor.max()) < window.size
            inputs[name] = inputs[name] % window.length if fits else inputs[name]
    piece = piece.with_inputs(inputs)
    try:
        with arithmetic(wide=piece.wide):
            programs = [_refitted(program, piece, window) for program in piece.programs]
    except Exception:
        return None
    return dataclasses.replace(piece, programs=tuple(programs))


def _refitted(program: Program, piece: Piece, window: _Window) -> Program:
    values, steps = program.start(piece.tensors()), []
    for step in program.steps:
        names = plan_for(step.op).arguments
        args = tuple(
            _sized(argument, window) if name in _SIZE_ARGUMENTS else argument
            for name, argument in zip(names, step.args, strict=False)
        )
        if reshapes(step):
            args = (args[0], _holding(values[step.operands()[0]].numel(), step, window))
        steps.append(dataclasses.replace(step, args=args))
        advance(steps[-1], values)
    return dataclasses.replace(program, steps=tuple(steps))


def _sized(argument: Any, window: _Window) -> Any:
    if isinstance(argument, list | tuple):
        return [_sized(item, window) for item in argument]
    return window.length if argument == window.size else argument


def _holding(elements: int, step: Step, window: _Window) -> list[int]:
    """A reshape's target: as it was, with the axis cut, or with an axis cut that contains it."""
    shape = list(step.args[1])
    merged = [
        [*shape[:axis], n // window.size * window.length, *shape[axis + 1 :]]
        for axis, n in enumerate(shape)
        if n > 0 and n % window.size == 0
    ]
    options = [shape, _sized(shape, window), *merged]
    return next((option for option in options if math.prod(option) == elements), options[1])
