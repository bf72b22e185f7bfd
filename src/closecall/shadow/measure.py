"""The few numbers that stand for a value once it is gone."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.model.bits import block_length
from closecall.model.dtypes import is_float
from closecall.model.graph import Fingerprint
from closecall.shadow.call import widen

# Additive masks start at float16's lowest number. Summed in, they would drown every other value.
_MASK_LEVEL = -6e4
# Squares of larger values would drown the rest too, and soon overflow.
_HUGE = 1e30
# A permutation moves most elements, so a sample of them shows it.
_ORDER_SAMPLES = 1021
# Enough to draw the size of a difference on a log scale. A prime does not keep step with rows.
_KEPT_SAMPLES = 61


class Measure(NamedTuple):
    fingerprint: Fingerprint
    ordering: float
    bits: int
    error: float
    sample: bytes = b""


UNMEASURED = Measure(Fingerprint(0, 0.0, 0.0, 0.0, 0), 0.0, 0, 0.0)


def measure(real: Tensor, exact: Tensor | None) -> Measure:
    """`exact` is None where it equals `real`."""
    order = sorted(range(real.ndim), key=real.stride, reverse=True)
    flat = _flat(real.detach(), order)
    if not (numel := len(flat)):
        return UNMEASURED
    flat_exact = None if exact is None or not is_float(real) else _flat(exact, order)
    totals, step = [0.0] * 5, block_length(flat)
    for start in range(0, numel, step):
        block = flat[start : start + step]
        wide = widen(block).double()
        sums = _sums(wide, wide if flat_exact is None else flat_exact[start : start + step])
        totals = [total + part for total, part in zip(totals, sums, strict=True)]
    total, magnitude, energy, squared_error, extremes = totals
    sample = (flat if flat_exact is None else flat_exact)[:: numel // _ORDER_SAMPLES + 1]
    sample = widen(sample).double().nan_to_num(1.0).clamp(_MASK_LEVEL, -_MASK_LEVEL)
    return Measure(
        Fingerprint(numel, total, magnitude, energy, int(extremes)),
        float(sample.dot(_order_weights(sample.device)[: len(sample)])),
        hash_values(flat),
        math.sqrt(squared_error / max(numel - extremes, 1)),
        b"".join(
            widen(values[:: numel // _KEPT_SAMPLES + 1]).double().numpy(force=True).tobytes()
            for values in (flat, flat if flat_exact is None else flat_exact)
        ),
    )


def _flat(tensor: Tensor, order: list[int]) -> Tensor:
    flat = tensor.permute(order).reshape(-1).resolve_conj().resolve_neg()
    return torch.view_as_real(flat).reshape(-1) if flat.is_complex() else flat


def _sums(real: Tensor, exact: Tensor) -> list[float]:
    extremes = 0
    low, high = torch.aminmax(exact)
    if not (low.item() > _MASK_LEVEL and high.item() < _HUGE):
        ordinary = (exact > _MASK_LEVEL) & (exact < _HUGE)
        extremes = len(exact) - int(ordinary.sum())
        # A mask may turn to minus infinity for no harm; a large value that overflows is a loss.
        overflowed = real.isinf() & exact.isfinite() & (exact > 0)
        real, exact = real.where(ordinary | overflowed, 0), exact.where(ordinary, 0)
    error = real - exact
    sums = torch.stack((exact.sum(), exact.abs().sum(), exact.dot(exact), error.dot(error)))
    total, magnitude, energy, squared_error = sums.tolist()
    squared_error = math.inf if math.isnan(squared_error) else squared_error
    return [total, magnitude, energy, squared_error, extremes]


def hash_values(tensor: Tensor) -> int:
    """Ignores layout, adds up over slices, and is the same in any float type up to float32."""
    flat = _flat(tensor.detach(), list(range(tensor.ndim)))
    return sum(map(_hash_block, flat.split(block_length(flat)))) % 2**64


def _hash_block(values: Tensor) -> int:
    if values.dtype is torch.float64:
        words = values.contiguous().view(torch.int64)
        words = words ^ (words >> 29)
    else:
        words = values.float().view(torch.int32).long()
    return int((words * words).sum())


@functools.cache
def _order_weights(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(_ORDER_SAMPLES, dtype=torch.float64, generator=generator, device="cpu")
    return weights.to(device).div(_ORDER_SAMPLES**0.5)
