"""Where in a tensor a difference lies. One pass, in blocks, that misses no element."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import block_length
from closecall.types.finding import TensorFinding
from closecall.types.pictures import ErrorMap, Measure, Profile

# As many cells as can be told apart in a report.
_ROWS, _COLUMNS = 32, 96
# A shorter axis, such as a 3 x 3 kernel's, makes a poor side of a map.
_LONG_AXIS = 5
# A difference in these is right to more digits than a shade can show, so widening would be waste.
_SUBTRACTED_AS_IS = (torch.float32, torch.float64)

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
    sides = (*down, across)
    peaks = {(axis,): np.zeros(counts[axis]) for axis in axes if axis not in sides}
    plane = np.zeros([counts[axis] for axis in sides])
    largest, worst = 0.0, None
    for block in _blocks((0,) * len(shape), first.detach(), second.detach(), 0):
        gap = _gap(block, dtypes)
        peak = _take(plane, sides, gap, block[0], steps)
        rest = gap.amax(sides, keepdim=True) if peaks else gap
        for kept, found in peaks.items():
            _take(found, kept, rest, block[0], steps)
        if peak > largest:
            largest, worst = peak, block
    if worst is None:
        return None
    inside = np.unravel_index(_gap(worst, dtypes).numpy(force=True).argmax(), worst[1].shape)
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
    """Cache-sized views, with the index of their first element."""
    room = 2 * block_length(first)
    if first.numel() <= room:
        yield origin, first, second
        return
    length = first.shape[axis]
    step = max(room * length // first.numel(), 1)
    for start in range(0, length, step):
        parts = (t.narrow(axis, start, min(step, length - start)) for t in (first, second))
        moved = (*origin[:axis], start, *origin[axis + 1 :])
        yield from _blocks(moved, next(parts), next(parts), axis + 1)


def _gap(block: Block, dtypes: tuple[torch.dtype, torch.dtype] | None) -> Tensor:
    _, first, second = block
    if first.dtype == second.dtype in _SUBTRACTED_AS_IS:
        gap = (first - second.to(first.device)).abs_()
        if gap.sum().isfinite() and (not dtypes or dtypes[0] == dtypes[1]):
            return gap
    gap = sizes.distance(first, second)
    if gap.ndim > first.ndim:
        gap = gap.amax(-1)
    floats = [dtype for dtype in dtypes or () if dtype.is_floating_point]
    if len(set(floats)) == 2 and gap.max() >= sizes.SENTINEL:
        # "The lowest number there is" means the same in every dtype.
        lowest = [
            (values <= torch.finfo(dtype).min).to(gap.device)
            for values, dtype in zip((first, second), floats, strict=True)
        ]
        gap.masked_fill_(lowest[0] & lowest[1], 0)
    return gap


def _take(
    peaks: Array, axes: tuple[int, ...], gap: Tensor, origin: tuple[int, ...], steps: list[int]
) -> float:
    """Raise the `peaks` over some axes to those of a block. Returns the block's largest."""
    others = [axis for axis, length in enumerate(gap.shape) if axis not in axes and length > 1]
    kept = (gap.amax(others) if others else gap).reshape([gap.shape[axis] for axis in axes])
    values, covered = kept.numpy(force=True), []
    for position, axis in reversed(list(enumerate(axes))):
        start, step = origin[axis], steps[axis]
        first, stop = start // step, (start + gap.shape[axis] - 1) // step + 1
        if step > 1:
            edges = (np.arange(first, stop) * step - start).clip(0)
            values = np.maximum.reduceat(values, edges, position)
        covered.append(slice(first, stop))
    part = peaks[tuple(reversed(covered))]
    np.maximum(part, values, out=part)
    return float(values.max())
