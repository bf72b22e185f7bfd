"""Random projections, which stand in for a tensor that is too large to store.

A sketch is linear, so the difference of two sketches is the sketch of the difference, and it has
about the same RMS. The weights are part of the file format: docs/recordings.md defines them.
"""

import functools
import hashlib
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from closecall.recordings.records import SKETCH_WIDTH, Numbers, Value
from closecall.types.precision import is_float
from closecall.types.wording import dtype_name

_BLOCK = SKETCH_WIDTH**2
# Each block reads the weights from another start, so that a pattern cannot cancel in all of them.
_SHIFT = 40_503
# Masks such as -1e9 would drown everything else, so they get a band of their own.
# No round number, because values that sit on the line could fall to either side.
_LARGE = 8191.37
# Sums of values beyond this could overflow.
_HUGE = 1e300
# Their sums take 256 kB.
_MOST_POSITIONS = 2**14
# In the last band, which counts what is no ordinary number.
_NAN, _PLUS_INFINITY, _MINUS_INFINITY = 1.0, 2.0, 4.0


def summarise(real: Tensor, exact: Tensor | None, *, whole: bool) -> Value:
    """A small tensor is always kept whole."""
    real = real.detach().resolve_conj().resolve_neg()
    exact = exact.detach().resolve_conj().resolve_neg() if exact is not None else None
    small = real.numel() <= SKETCH_WIDTH
    kept = Numbers(_copy(real), None if exact is None else _copy(exact)) if whole or small else None
    digest = hashlib.sha256()
    for block in _blocks(real):
        # Whole numbers mean the same in any width.
        words = block if is_float(real) else block.long()
        digest.update(words.contiguous().view(torch.uint8).numpy(force=True).data)
    sketch = None if small else _sketch(real, exact)
    return Value(tuple(real.shape), dtype_name(real.dtype), digest.hexdigest(), kept, sketch)


def by_position(numbers: Numbers) -> Numbers | None:
    """One weighted sum for each row of a matrix, or for each place along the first two axes."""
    real, exact = numbers
    shape = real.shape[: min(real.ndim - 1, 2)]
    if not (real.is_floating_point() and real.numel() and real.ndim > 1):
        return None
    if math.prod(shape) > _MOST_POSITIONS:
        return None
    sums = []
    for tensor in (real,) if exact is None else (real, exact):
        rows = tensor.detach().reshape(math.prod(shape), -1)
        width = rows.shape[1]
        weights = _weights().repeat(math.ceil(width / len(_weights())))[:width] / math.sqrt(width)
        parts = []
        for block in rows.split(max(_BLOCK // width, 1)):
            if not (wide := block.cpu().double()).abs().max() < _LARGE:
                return None
            parts.append((wide * weights).sum(1))
        sums.append(torch.cat(parts).view(shape))
    return Numbers(*sums)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).cpu()
    return (flat[start : start + _BLOCK].contiguous() for start in range(0, len(flat), _BLOCK))


def _sketch(real: Tensor, exact: Tensor | None) -> Numbers:
    blocks = zip(*(_blocks(tensor) for tensor in (real, exact) if tensor is not None), strict=True)
    sums = []
    for index, parts in enumerate(blocks):
        start = index * _SHIFT % _BLOCK
        bands = _bands(parts)
        weighted = bands * _weights()[start : start + bands.shape[-1]]
        if spare := -bands.shape[-1] % SKETCH_WIDTH:
            weighted = torch.nn.functional.pad(weighted, (0, spare))
        sums.append(weighted.unflatten(-1, (-1, SKETCH_WIDTH)).sum(-2).flatten(1))
    length = max(part.shape[1] for part in sums)
    padded = [torch.nn.functional.pad(part, (0, length - part.shape[1])) for part in sums]
    # Along the last axis `sum` adds pairwise, which keeps its own error at a few last places.
    total = torch.stack(padded, -1).sum(-1) / math.sqrt(real.numel() / SKETCH_WIDTH)
    return Numbers(total[0].clone(), None if exact is None else total[1].clone())


def _bands(parts: tuple[Tensor, ...]) -> Tensor:
    """[real and exact, band, element]. The exact value says which band an element is in."""
    values = torch.empty((len(parts), 1, len(parts[0])), dtype=torch.float64, device="cpu")
    for row, part in zip(values, parts, strict=True):
        row.copy_(part)
    real, exact = values[0], values[-1]
    low, high = torch.aminmax(exact)
    if float(low) > -_LARGE and float(high) < _LARGE:
        return values
    dtype = parts[0].dtype
    # "The lowest number there is" means the same in every dtype, and so does what it overflows to.
    lowest = torch.finfo(dtype).min if dtype.is_floating_point else -_HUGE
    below = (exact <= max(lowest, -_HUGE)) | ((real == lowest) & (exact < -_LARGE))
    codes = exact.isnan() * _NAN + (exact >= _HUGE) * _PLUS_INFINITY + below * _MINUS_INFINITY
    ordinary = exact.abs() < _LARGE
    large = ~ordinary & (codes == 0)
    bands = values.where(ordinary, 0), values.where(large, 0), codes.double().expand_as(values)
    return torch.cat(bands, 1)


@functools.cache
def _weights() -> Tensor:
    """From a hash, because a generator's stream may change between versions and processors."""
    words = np.frombuffer(hashlib.shake_128(b"closecall").digest(8 * _BLOCK), "<u4")
    sizes = 0.5 + (words >> 1) / 2.0**31
    return torch.from_numpy(np.where(words & 1, -sizes, sizes))
