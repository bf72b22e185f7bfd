"""Where in a tensor a difference lies. One pass, in blocks, that misses no element."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.judge import sizes
from closecall.model.bits import block_length
from closecall.model.finding import TensorFinding
from closecall.model.pictures import ErrorMap, Measure, Profile

# As many cells as can be told apart in a report.
_ROWS, _COLUMNS = 32, 96
# A shorter axis, such as a 3 x 3 kernel's, makes a poor side of a map.
_LONG_AXIS = 5

Array = np.ndarray[Any, np.dtype[np.float64]]
Block = tuple[tuple[int, ...], Tensor, Tensor]


def error_map(
    tensor: TensorFinding,
    measure: Measure,
    first: Tensor,
    second: Tensor,
    dtypes: tuple[torch.dtype, torch.dtype] | None = None,
) -> ErrorMap | None:
    """None where there is nothing to see. `dtypes` are those of the two sides' real values."""
    shape = tuple(first.shape)
    if shape != tuple(second.shape) or first.numel() < 2:
        return None
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    ranked = sorted(axes, key=lambda axis: min(shape[axis], _LONG_AXIS))
    *down, across = sorted(ranked[-2:])
    steps = [
        math.ceil(length / (_ROWS if axis in down else _COLUMNS))
        for axis, length in enumerate(shape)
    ]
    counts = [math.ceil(length / step) for length, step in zip(shape, steps, strict=True)]
    groups = [(*down, across), *((axis,) for axis in axes if axis not in (*down, across))]
    peaks = {group: np.zeros([counts[axis] for axis in group]) for group in groups}
    largest, worst = 0.0, None
    for block in _blocks((0,) * len(shape), first.detach(), second.detach(), 0):
        gap, stretches = _gap(block, dtypes), {}
        for axis in reversed(axes):
            gap, stretches[axis] = _pooled(gap, axis, block[0][axis], steps[axis])
        for group, found in peaks.items():
            others = tuple(axis for axis in range(len(shape)) if axis not in group)
            part = found[tuple(stretches[axis] for axis in group)]
            np.maximum(part, gap.max(others), out=part)
        if (peak := gap.max()) > largest:
            largest, worst = peak, block
    if worst is None:
        return None
    gap, plane = _gap(worst, dtypes), peaks.pop(groups[0])
    inside = np.unravel_index(gap.argmax(), gap.shape)
    lines = {axis: found for (axis,), found in peaks.items()}
    lines |= {down[0]: plane.max(1), across: plane.max(0)} if down else {across: plane}
    return ErrorMap(
        name=tensor.name,
        kind=tensor.kind,
        shape=shape,
        measure=measure,
        profiles=tuple(Profile(a, steps[a], tuple(lines[a].tolist())) for a in axes),
        plane=(down[0], across) if down else None,
        cells=tuple(map(tuple, plane.tolist())) if down else (),
        peak_at=tuple(start + int(at) for start, at in zip(worst[0], inside, strict=True)),
    )


def _blocks(origin: tuple[int, ...], first: Tensor, second: Tensor, axis: int) -> Iterator[Block]:
    """Views of a few cache-sized blocks each, with the index of their first element."""
    room = 4 * block_length(first)
    if first.numel() <= room:
        yield origin, first, second
        return
    length = first.shape[axis]
    step = max(room * length // first.numel(), 1)
    for start in range(0, length, step):
        parts = (t.narrow(axis, start, min(step, length - start)) for t in (first, second))
        moved = (*origin[:axis], start, *origin[axis + 1 :])
        yield from _blocks(moved, next(parts), next(parts), axis + 1)


def _gap(block: Block, dtypes: tuple[torch.dtype, torch.dtype] | None) -> Array:
    _, first, second = block
    gap = sizes.distance(first, second)
    if gap.ndim > first.ndim:
        gap = gap.amax(-1)
    floats = [dtype for dtype in dtypes or () if dtype.is_floating_point]
    if len(set(floats)) == 2 and gap.max() >= sizes.SENTINEL:
        # "The lowest number there is" means the same in every dtype.
        theirs, ours = (
            (values <= torch.finfo(dtype).min).to(gap.device)
            for values, dtype in zip((first, second), floats, strict=True)
        )
        gap.masked_fill_(theirs & ours, 0)
    return gap.numpy(force=True)


def _pooled(gap: Array, axis: int, start: int, step: int) -> tuple[Array, slice]:
    """The largest value in each stretch of an axis, and which of its stretches those are."""
    stretches = slice(start // step, (start + gap.shape[axis] - 1) // step + 1)
    if step == 1 or gap.shape[axis] == 1:
        return gap, stretches
    edges = (np.arange(stretches.start, stretches.stop) * step - start).clip(0)
    return np.maximum.reduceat(gap, edges, axis), stretches
