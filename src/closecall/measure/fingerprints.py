"""The few numbers that stand for a value once it is gone."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from closecall.types import devices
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
_ZERO = torch.zeros((), dtype=torch.float64, device="cpu")


class Measure(NamedTuple):
    fingerprint: Fingerprint
    ordering: float
    bits: int
    error: float
    sample: bytes = b""


UNMEASURED = Measure(Fingerprint(0, 0.0, 0.0, 0.0, 0), 0.0, 0, 0.0)


def measure(real: Tensor, exact: Tensor | None) -> Measure:
    """`exact` is None where it equals `real`."""
    return unpacked(packed(real, exact).cpu()) if real.numel() else UNMEASURED


def packed(real: Tensor, exact: Tensor | None) -> Tensor:
    """All that `unpacked` needs, in one tensor. The host does not wait for an accelerator."""
    exact = exact if is_float(real) else None
    flat = _flat(real.detach(), real)
    values = flat if exact is None else _flat(exact, real)
    numel, length = flat.numel(), block_length(flat)
    scratch = flat.new_empty(min(numel, length), dtype=torch.int64)
    # Made first: small tensors kept between the blocks' temporaries would pin their memory.
    blocks = flat.split(length)
    sums = flat.new_empty(len(blocks), 5, dtype=torch.float64)
    bits = flat.new_zeros(1, dtype=torch.int64)
    for block, exact_block, row in zip(blocks, values.split(length), sums, strict=True):
        room = scratch if block.numel() == length else scratch[: block.numel()]
        own = _sums(block, None if exact is None else exact_block, room.view(torch.float64))
        torch.stack(own, out=row)
        bits += _hash_block(block, room)
    kept = _every(flat, KEPT_SAMPLES)
    return torch.cat(
        (
            sums.sum(0),
            bits.view(torch.float64),
            kept.new_full((1,), numel),
            kept,
            _every(values, KEPT_SAMPLES),
            _every(values, ORDER_SAMPLES),
        )
    )


def unpacked(numbers: Tensor) -> Measure:
    array = numbers.numpy(force=True)
    total, magnitude, energy, squared_error, extremes, _, numel = array[:7].tolist()
    kept = 2 * len(range(0, int(numel), int(numel) // KEPT_SAMPLES + 1))
    sample = np.nan_to_num(array[7 + kept :], nan=1).clip(_MASK_LEVEL, -_MASK_LEVEL)
    return Measure(
        Fingerprint(int(numel), total, magnitude, energy, int(extremes)),
        float(ordering(sample)),
        int(array.view(np.uint64)[5]),
        math.inf
        if math.isnan(squared_error)
        else math.sqrt(squared_error / max(numel - extremes, 1)),
        array[7 : 7 + kept].tobytes(),
    )


def _every(flat: Tensor, count: int) -> Tensor:
    return flat[:: len(flat) // count + 1].double()


def _flat(tensor: Tensor, like: Tensor) -> Tensor:
    flat = in_memory_order(tensor, like).reshape(-1).resolve_conj().resolve_neg()
    flat = torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat
    return flat.to(float64_device(flat.device))


def _sums(real: Tensor, exact: Tensor | None, room: Tensor) -> list[Tensor]:
    """Total, magnitude, energy and squared error of the ordinary values, and how many are not."""
    if not devices.is_accelerator(real):
        sums = _plain_sums(real, exact, room)
        if float(sums[2]) < ORDINARY_ENERGY or _all_ordinary(real if exact is None else exact):
            return [*sums, _ZERO]
    real = real.double()
    exact = real if exact is None else exact.double()
    ordinary = (exact > _MASK_LEVEL) & (exact < _HUGE)
    # A mask may turn to minus infinity for no harm; a large value that overflows is a loss.
    overflowed = real.isinf() & exact.isfinite() & (exact > 0)
    sums = _plain_sums(real.where(ordinary | overflowed, 0), exact.where(ordinary, 0), room)
    return [*sums, (~ordinary).sum(dtype=torch.float64)]


def _plain_sums(real: Tensor, exact: Tensor | None, room: Tensor) -> list[Tensor]:
    values = room.copy_(real) if exact is None else exact.double()
    total, energy = values.sum(), values.dot(values)
    magnitude = torch.abs(values, out=room).sum()
    if exact is None:
        return [total, magnitude, energy, _ZERO]
    error = room.copy_(real).sub_(values)
    return [total, magnitude, energy, error.dot(error)]


def _all_ordinary(values: Tensor) -> bool:
    low, high = torch.aminmax(values.double())
    return float(low) > _MASK_LEVEL and float(high) < _HUGE


def hash_values(tensor: Tensor) -> int:
    """Ignores layout, adds up over slices, and is the same in any float type up to float32."""
    flat = _flat(tensor.detach(), tensor)
    blocks = flat.split(block_length(flat))
    hashes = (_hash_block(block, torch.empty_like(block, dtype=torch.int64)) for block in blocks)
    return int(sum(hashes)) % 2**64


def _hash_block(values: Tensor, room: Tensor) -> Tensor:
    if values.dtype is torch.float64:
        given = values.contiguous().view(torch.int64)
        words = torch.bitwise_right_shift(given, FOLD, out=room).bitwise_xor_(given)
    else:
        words = room.copy_(values.float().view(torch.int32))
    if words.numel() <= CACHED_ELEMENTS and not devices.is_accelerator(words):
        # On one thread, NumPy squares 64-bit integers three times as fast.
        array = words.numpy()
        np.square(array, out=array)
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
