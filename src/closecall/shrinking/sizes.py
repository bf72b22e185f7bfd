"""Shorter axes. A smaller snippet is kept only if it shows the same fault, not just any gap."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow.call import plan_for
from closecall.shadow.custom_ops import definition
from closecall.shadow.tape import TapeStep
from closecall.shrinking import assertion
from closecall.shrinking.launches import is_launch
from closecall.shrinking.program import Program, advance, memory_order, reshapes
from closecall.shrinking.running import Outcome
from closecall.shrinking.snippet import Snippet
from closecall.shrinking.trials import Trials
from closecall.types.precision import is_float

# Plain values often show a fault more clearly, so it may grow more than it may fade.
_FADE, _LEAP = 10, 1000
# Kernels that do not check their sizes, and may read out of bounds without crashing. For the first
# kind, all axes of one length are cut together. The second takes sizes as numbers, and gets no cut.
_TRUSTS_SHAPES = re.compile(r"backward|^native_|^_(?!to_copy|unsafe_view|softmax|log_softmax)")
_TRUSTS_SIZES = re.compile(r"mkldnn|cudnn|miopen|nnpack|thnn|rnn|_fwd|multi_head|embedding_bag")
_SIZE_ARGUMENTS = frozenset({"size", "shape", "input_sizes", "normalized_shape", "bias_sizes"})


class _Window(NamedTuple):
    # Input name and axis.
    axes: frozenset[tuple[str, int]]
    size: int
    start: int
    length: int


def smaller(outcome: Outcome, trials: Trials) -> Outcome:
    # Cuts that were tried, and lengths at which a kernel crashed or hung.
    tried, fatal = set[object](), set[object]()
    while True:
        for window in _windows(outcome):
            if (key := window[:1] + window[2:]) in tried or (window.axes, window.length) in fatal:
                continue
            if not trials.has_time():
                return outcome
            tried.add(key)
            lost = trials.lost
            if found := _attempt(outcome, window, trials):
                outcome = found
                break
            if trials.lost > lost:
                fatal.add((window.axes, window.length))
        else:
            return outcome


def _windows(outcome: Outcome) -> Iterator[_Window]:
    snippet = outcome.snippet
    ops = {step.op for program in snippet.programs for step in program.steps}
    custom = [op for op in ops if not plan_for(op).builtin]
    families = [plan_for(op).family for op in ops]
    trusting = bool(custom) or any(map(_TRUSTS_SHAPES.search, families))
    indexed = not all(map(is_float, snippet.inputs.values()))
    if (
        any(definition(op) is None or is_launch(op) for op in custom)
        or any(map(_TRUSTS_SIZES.search, families))
        or (
            indexed and any("backward" in family or "unsafe_index" in family for family in families)
        )
    ):
        return
    worst = torch.unravel_index(
        assertion.differences(outcome.expected, outcome.actual).argmax(),
        outcome.expected.shape or (1,),
    )
    sizes = {n for tensor in snippet.inputs.values() for n in tensor.shape if n > 1}
    for size in sorted(sizes, reverse=True):
        axes = [
            (name, axis)
            for name, tensor in snippet.inputs.items()
            for axis, n in enumerate(tensor.shape)
            if n == size
        ]
        groups = [frozenset(axes)]
        if not (trusting or snippet.runner):
            # Unrelated axes can have one length by chance.
            groups += [frozenset(a for a in axes if a[1] == axis) for _, axis in axes]
            groups += [frozenset(a for a in axes if a[1] == snippet.inputs[a[0]].ndim - 1)]
            groups += [frozenset([one]) for one in axes]
        near = [int(i) for i, n in zip(worst, outcome.expected.shape, strict=False) if n == size]
        for group in filter(None, dict.fromkeys(groups)):
            for length in sorted({n for n in (1, 2, 4, size // 4, size // 2) if 0 < n < size}):
                # A compile takes seconds, so each length gets one try.
                starts = [min(i, size - length) for i in near] + [0]
                for start in dict.fromkeys(starts[:1] if snippet.runner else starts):
                    yield _Window(group, size, start, length)


def _attempt(outcome: Outcome, window: _Window, trials: Trials) -> Outcome | None:
    snippet = outcome.snippet
    refit = functools.partial(_with_refitted_ops, window=window)
    found = trials.vary(snippet.with_inputs(_cut_inputs(snippet, window)), refit)
    if not found or not found.fails or not keeps_size(found, outcome):
        return None
    if snippet.alike or _is_slice_of(found, outcome, window):
        return found
    if not snippet.free:
        return None
    # Dropping terms of a sum is the same as setting them to zero.
    padded = trials.vary(snippet.with_inputs(_zeroed_outside(snippet, window)))
    return found if padded and _is_slice_of(found, padded, window) else None


def keeps_size(found: Outcome, earlier: Outcome) -> bool:
    """A gap that fades is turning into noise. One that leaps, or a new NaN, is another fault."""
    finite = [
        bool(o.expected.isfinite().all() & o.actual.isfinite().all()) for o in (found, earlier)
    ]
    now, before = min(found.gap, 1.0), min(earlier.gap, 1.0)
    return before / _FADE <= now <= before * _LEAP and finite[0] >= finite[1]


def _is_slice_of(small: Outcome, large: Outcome, window: _Window) -> bool:
    for part, whole in ((small.expected, large.expected), (small.actual, large.actual)):
        if part.ndim != whole.ndim or any(map(int.__gt__, part.shape, whole.shape)):
            return False
        for axis, (short, long) in enumerate(zip(part.shape, whole.shape, strict=True)):
            start = min(window.start * long // window.size, long - short)
            whole = whole.narrow(axis, start, short)
        if assertion.gap(whole, part) > small.tolerance / 2:
            return False
    return True


def _narrowed(name: str, tensor: Tensor, window: _Window) -> Tensor:
    for axis in (axis for owner, axis in window.axes if owner == name):
        tensor = tensor.narrow(axis, window.start, window.length)
    return tensor


def _zeroed_outside(snippet: Snippet, window: _Window) -> dict[str, Tensor]:
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in snippet.inputs.items()}
    for name, tensor in snippet.inputs.items():
        _narrowed(name, zeroed[name], window).copy_(_narrowed(name, tensor, window))
    return zeroed


def _cut_inputs(snippet: Snippet, window: _Window) -> dict[str, Tensor]:
    inputs = {}
    for name, tensor in snippet.inputs.items():
        order = memory_order(tensor)
        part = _narrowed(name, tensor, window).permute(order).contiguous()
        inputs[name] = part.permute([order.index(axis) for axis in range(part.ndim)])
        if snippet.alike and tensor.dtype is torch.int64 and tensor.numel():
            # Indices into the axis that is being cut.
            fits = window.length <= int(tensor.max()) < window.size
            inputs[name] = inputs[name] % window.length if fits else inputs[name]
    return inputs


def _with_refitted_ops(snippet: Snippet, window: _Window) -> Snippet:
    programs = [_refitted(program, snippet, window) for program in snippet.programs]
    return dataclasses.replace(snippet, programs=tuple(programs))


def _refitted(program: Program, snippet: Snippet, window: _Window) -> Program:
    values, steps = program.start(snippet.tensors()), []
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
        if plan_for(step.op).family == "slice" and not values[step.outputs[0]].numel():
            # Attention kernels divide by such a length, and a new worker takes seconds.
            raise IndexError("the cut leaves nothing of a slice")
    return dataclasses.replace(program, steps=tuple(steps))


def _sized(argument: Any, window: _Window) -> Any:
    if isinstance(argument, list | tuple):
        return [_sized(item, window) for item in argument]
    return window.length if argument == window.size else argument


def _holding(elements: int, step: TapeStep, window: _Window) -> list[int]:
    """A reshape's target: as it was, with the axis cut, or with an axis cut that contains it."""
    shape = list(step.args[1])
    merged = [
        [*shape[:axis], n // window.size * window.length, *shape[axis + 1 :]]
        for axis, n in enumerate(shape)
        if n > 0 and n % window.size == 0
    ]
    options = [shape, _sized(shape, window), *merged]
    return next((option for option in options if math.prod(option) == elements), options[1])
