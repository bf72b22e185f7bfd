"""Measuring a difference against noise, so that neither a norm nor one lucky element misleads."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from closecall.types.bits import CACHED_ELEMENTS
from closecall.types.devices import float64_device

# A single row or element strays further from its own noise than the whole tensor does, by about
# these factors among a million Gaussian values.
_LINE_ALLOWANCE = 2
_ELEMENT_ALLOWANCE = 5
# With an error of this share, not even the first digit of a result can be trusted.
FAR_OFF = 0.1
# From this many elements up, the size of an error no longer depends much on luck.
STEADY_FROM = 16
# Additive masks start at -1e4. Values this large, and this far above the rest, are judged apart.
SENTINEL = 8192
_SENTINEL_GAP = 64
# Longer than any vocabulary, whose columns each have a meaning.
_LONGEST_ROW = 2**20


def wide(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """Float64 values; a complex tensor gains a last axis for its two parts."""
    device = (tensor if like is None else like).device
    tensor = tensor.to(float64_device(device)).resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double()


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Zero where both hold the same NaN or infinity, and infinite where only one does."""
    whole_numbers = not any(t.is_floating_point() or t.is_complex() for t in (first, second))
    if whole_numbers:
        # Subtracting first keeps a difference of one between values beyond 2**53.
        return wide(first.long() - second.to(first.device).long()).abs_()
    if first.is_complex() != second.is_complex():
        return torch.full_like(wide(first), math.inf)
    first, second = wide(first), wide(second, first)
    gap = (first - second).abs_()
    if not gap.sum().isfinite():
        alike = (first == second) | (first.isnan() & second.isnan())
        gap = gap.nan_to_num_(math.inf, math.inf).masked_fill_(alike, 0)
    return gap


def finite(values: Tensor) -> Tensor:
    return values if values.sum().isfinite() else values.nan_to_num(0.0, 0.0, 0.0)


def norm(values: Tensor) -> float:
    size = float(torch.linalg.vector_norm(values))
    if (
        size in (0, math.inf)
        and values.numel()
        and 0 < (largest := float(values.abs().max())) < math.inf
    ):
        return largest * float(torch.linalg.vector_norm(values / largest))
    return size


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return float(finite(wide(tensor)).abs().max()) if tensor.numel() else 0.0


def ratio(size: float, unit: float) -> float:
    return size / unit if unit else math.inf if size else 0.0


def relative(difference: Tensor, values: Tensor) -> float:
    """RMS of a difference over that of the values, without masks that would dwarf them."""
    values = finite(wide(values, difference))
    return max(
        ratio(norm(_only(difference, part)), norm(_only(values, part))) for part in _classes(values)
    )


def excess(difference: Tensor, noise: Tensor, values: Tensor) -> float:
    """How many times the noise a difference is: overall, or in its worst row, column or element."""
    if not difference.numel() or (largest := float(difference.max())) == 0:
        return 0.0
    if largest == math.inf:
        return math.inf
    noise = finite(noise).to(difference.device)
    return max(
        _excess(_only(difference, part), _only(noise, part))
        for part in _classes(finite(wide(values, difference)))
    )


def row_length(tensor: Tensor) -> int:
    """A very long row counts as several, so that it can be worked on in pieces."""
    length = next((length for length in reversed(tensor.shape) if length > 1), 1)
    if length <= _LONGEST_ROW:
        return length
    return next((n for n in range(CACHED_ELEMENTS, STEADY_FROM, -1) if length % n == 0), length)


def allowance(length: int) -> float:
    """Short lines are nearly as erratic as single elements."""
    return float(max(_LINE_ALLOWANCE, _ELEMENT_ALLOWANCE / length**0.25))


def _classes(values: Tensor) -> Iterator[Tensor | None]:
    if values.numel() and max(map(abs, map(float, torch.aminmax(values)))) >= SENTINEL:
        magnitude = values.abs()
        rest = magnitude[(magnitude < SENTINEL) & (magnitude > 0)]
        if rest.numel():
            sentinels = magnitude >= max(SENTINEL, _SENTINEL_GAP * float(rest.max()))
            yield from (sentinels, ~sentinels)
            return
    yield None


def _only(values: Tensor, part: Tensor | None) -> Tensor:
    return values if part is None else values.where(part, 0)


def _excess(difference: Tensor, noise: Tensor) -> float:
    total = norm(noise)
    worst = ratio(norm(difference), total)
    if worst in (0, math.inf):
        return worst
    width = row_length(difference)
    typical = total / noise.numel() ** 0.5
    difference, noise = difference.reshape(-1, width) / typical, noise.reshape(-1, width) / typical
    floor = noise.clamp(min=1)
    for axis in (0, 1):
        length = difference.shape[axis] ** 0.5
        lines = torch.linalg.vector_norm(noise, dim=axis, keepdim=True).div_(length).clamp_(min=1)
        torch.maximum(floor, lines, out=floor)
        sizes = torch.linalg.vector_norm(difference, dim=axis, keepdim=True).div_(length)
        worst = max(worst, float((sizes / lines).max()) / allowance(difference.shape[axis]))
    return max(worst, float(difference.div_(floor).max()) / allowance(1))


class Spread:
    """The size of a tensor's moves over several perturbed runs, element by element."""

    def __init__(self) -> None:
        self._squares: Tensor | None = None
        self._peak: Tensor | None = None
        self._runs = 0

    def add(self, move: Tensor) -> None:
        move = finite(move)
        self._runs += 1
        self._squares = move.square() if self._squares is None else self._squares + move.square()
        self._peak = move if self._peak is None else torch.maximum(self._peak, move)

    def size(self) -> Tensor | None:
        if self._squares is None or self._peak is None:
            return None
        # A decision that flips in one run of many is no smaller for being rare.
        return torch.maximum((self._squares / self._runs).sqrt(), self._peak / 2)
