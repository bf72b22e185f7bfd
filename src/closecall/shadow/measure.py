"""The few numbers that stand for a value once it is gone."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from closecall.types.bits import CACHED_ELEMENTS, block_length, in_memory_order
from closecall.types.devices import float64_device
from closecall.types.graph import Fingerprint
from closecall.types.precision import is_float

# Additive masks start at float16's lowest number. Summed in, they would drown every other value.
_MASK_LEVEL = -6e4
# Squares of larger values would drown the rest too, and soon overflow.
_HUGE = 1e30
# With less energy than this, no value can be either.
ORDINARY_ENERGY = _MASK_LEVEL**2
# A permutation moves most elements, so a sample of them shows it.
ORDER_SAMPLES = 1021
# Enough to draw the size of a difference on a log scale. A prime does not keep step with rows.
KEPT_SAMPLES = 61
# Squaring pushes the top bits of a float64 out of the word, so they are folded down first.
FOLD = 29


class Measure(NamedTuple):
    fingerprint: Fingerprint
    ordering: float
    bits: int
    error: float
    sample: bytes = b""


UNMEASURED = Measure(Fingerprint(0, 0.0, 0.0, 0.0, 0), 0.0, 0, 0.0)


def measure(real: Tensor, exact: Tensor | None) -> Measure:
    """`exact` is None where it equals `real`."""
    if not real.numel():
        return UNMEASURED
    exact = exact if is_float(real) else None
    flat = _flat(real.detach(), real)
    values = flat if exact is None else _flat(exact, real)
    numel, length = len(flat), block_length(flat)
    blocks = list(zip(flat.split(length), values.split(length), strict=True))
    scratch = flat.new_empty(min(numel, length), dtype=torch.int64)
    sums, hashes = [], []
    for block, exact_block in blocks:
        room = scratch if len(block) == len(scratch) else scratch[: len(block)]
        sums += _sums(block, None if exact is None else exact_block, room.view(torch.float64))
        hashes.append(_hash_block(block, room))
    parts = (
        torch.stack(sums),
        torch.stack(hashes).sum(0, keepdim=True).view(torch.float64),
        _every(values, ORDER_SAMPLES),
        torch.cat([_every(flat, KEPT_SAMPLES), _every(values, KEPT_SAMPLES)]),
    )
    # One transfer for the whole tensor: a GPU makes the host wait for each.
    fetched = torch.cat(parts).cpu().split(list(map(len, parts)))
    totals, bits, ordered, kept = (part.numpy(force=True) for part in fetched)
    rows, extremes = totals.reshape(len(blocks), -1).tolist(), 0
    for row, (block, exact_block) in zip(rows, blocks, strict=True):
        if not row[2] < ORDINARY_ENERGY and (ordinary := _without_extremes(block, exact_block)):
            row[:] = ordinary[0][: len(row)]
            extremes += ordinary[1]
    total, magnitude, energy, *errors = map(sum, zip(*rows, strict=True))
    squared_error = math.inf if math.isnan(sum(errors)) else sum(errors)
    sample = np.nan_to_num(ordered, nan=1).clip(_MASK_LEVEL, -_MASK_LEVEL)
    return Measure(
        Fingerprint(numel, total, magnitude, energy, extremes),
        float(ordering(sample)),
        int(bits.view(np.uint64)[0]),
        math.sqrt(squared_error / max(numel - extremes, 1)),
        kept.tobytes(),
    )


def _every(flat: Tensor, count: int) -> Tensor:
    return flat[:: len(flat) // count + 1].double()


def _flat(tensor: Tensor, like: Tensor) -> Tensor:
    flat = in_memory_order(tensor, like).reshape(-1).resolve_conj().resolve_neg()
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    return flat.to(float64_device(flat.device))


def _sums(real: Tensor, exact: Tensor | None, room: Tensor) -> list[Tensor]:
    """Total, magnitude and energy; then the squared error, if there can be one."""
    values = room.copy_(real) if exact is None else exact.double()
    total, energy = values.sum(), values.dot(values)
    sums = [total, torch.abs(values, out=room).sum(), energy]
    if exact is not None:
        error = room.copy_(real).sub_(values)
        sums.append(error.dot(error))
    return sums


def _without_extremes(real: Tensor, exact: Tensor) -> tuple[list[float], int] | None:
    """The sums of the other values, and how many were left out. None if none were."""
    real, exact = real.double(), exact.double()
    low, high = torch.aminmax(exact)
    if low.item() > _MASK_LEVEL and high.item() < _HUGE:
        return None
    ordinary = (exact > _MASK_LEVEL) & (exact < _HUGE)
    # A mask may turn to minus infinity for no harm; a large value that overflows is a loss.
    overflowed = real.isinf() & exact.isfinite() & (exact > 0)
    real, exact = real.where(ordinary | overflowed, 0), exact.where(ordinary, 0)
    sums = _sums(real, exact, torch.empty_like(real))
    return torch.stack(sums).tolist(), len(exact) - int(ordinary.sum())


def hash_values(tensor: Tensor) -> int:
    """Ignores layout, adds up over slices, and is the same in any float type up to float32."""
    flat = _flat(tensor.detach(), tensor)
    blocks = flat.split(block_length(flat))
    return sum(int(_hash_block(b, torch.empty_like(b, dtype=torch.int64))) for b in blocks) % 2**64


def _hash_block(values: Tensor, room: Tensor) -> Tensor:
    if values.dtype is torch.float64:
        given = values.contiguous().view(torch.int64)
        words = torch.bitwise_right_shift(given, FOLD, out=room).bitwise_xor_(given)
    else:
        words = room.copy_(values.float().view(torch.int32))
    if words.is_cpu and len(words) <= CACHED_ELEMENTS:
        # On one thread, NumPy squares 64-bit integers three times as fast.
        np.square(words.numpy(), out=words.numpy())
        return words.sum()
    return words.mul_(words).sum()


def ordering(samples: NDArray[Any]) -> Any:
    """Along the last axis."""
    return np.einsum("...j,j", samples, _order_weights()[: samples.shape[-1]])


@functools.cache
def _order_weights() -> NDArray[Any]:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(ORDER_SAMPLES, dtype=torch.float64, generator=generator, device="cpu")
    return weights.div(ORDER_SAMPLES**0.5).numpy()
