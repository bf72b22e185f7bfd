"""The measure of a script's `assert_close`. It steers the search, and gives no verdict."""

import torch
from torch import Tensor

from closecall.shadow.call import widen

# The median of an embedding table takes seconds, and that of so many elements is as good.
_SAMPLED = 100_000


def _numbers(tensor: Tensor) -> Tensor:
    wide = widen(tensor.detach())
    return wide if wide.is_complex() else wide.double()


def typical(expected: Tensor, actual: Tensor) -> float:
    """The median size. A mean would be swamped by a mask of -1e12."""
    for tensor in (expected, actual):
        sizes = tensor.detach().flatten()
        sizes = _numbers(sizes[:: sizes.numel() // _SAMPLED | 1]).abs()
        if (sizes := sizes[sizes.isfinite() & (sizes > 0)]).numel():
            return float(sizes.median())
    return 1.0


def differences(expected: Tensor, actual: Tensor) -> Tensor:
    """Per element, over that element's size plus the typical size. 1 where just one is finite."""
    first, second = _numbers(expected), _numbers(actual).to(expected.device)
    relative = (second - first).abs() / (first.abs() + typical(expected, actual))
    same = (first == second) | (first.isnan() & second.isnan())
    return torch.where(same, 0.0, relative.nan_to_num(1.0, 1.0))


def gap(expected: Tensor, actual: Tensor) -> float:
    if expected.shape != actual.shape:
        return 1.0
    if (expected.dtype, expected.device) == (actual.dtype, actual.device) and expected.equal(
        actual
    ):
        return 0.0
    return float(differences(expected, actual).max()) if expected.numel() else 0.0
