"""Large tensors, reduced to a few numbers per row and column in one cache-sized pass.

A profile settles the plain cases at a fraction of the cost of `sizes`, which judges the rest.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.judge import sizes
from closecall.model.bits import CACHED_ELEMENTS, block_length


class Profile(NamedTuple):
    # Norms along each row and each column, and each row's largest magnitude.
    rows: Tensor
    columns: Tensor
    peaks: Tensor
    norm: float

    def times(self, factor: float) -> "Profile":
        return Profile(
            self.rows * factor, self.columns * factor, self.peaks * factor, self.norm * factor
        )

    def at_least(self, other: "Profile") -> "Profile":
        """No more than the profile of the two tensors' elementwise maximum."""
        parts = (
            mine.maximum(its.to(mine.device)) for mine, its in zip(self[:3], other[:3], strict=True)
        )
        rows, columns, peaks = parts
        return Profile(rows, columns, peaks, sizes.norm(rows))


def profile(first: Tensor, second: Tensor | None = None) -> Profile | None:
    """Of `first - second`. None for small tensors, and for those with masks, NaN or infinity."""
    both = (first,) if second is None else (first, second)
    if first.numel() <= CACHED_ELEMENTS or not all(
        t.is_floating_point() and t.shape == first.shape for t in both
    ):
        return None
    width = sizes.row_length(first)
    height = max(block_length(first) // width, 1)
    blocks = [tensor.reshape(-1, width).split(height) for tensor in both]
    rows, peaks, columns = [], [], sizes.wide(first.new_zeros(width))
    for block, *subtrahend in zip(*blocks, strict=True):
        values = sizes.wide(block)
        squares = (
            (values - sizes.wide(subtrahend[0], values)).square_()
            if subtrahend
            else values.square()
        )
        rows.append(squares.sum(1))
        peaks.append(squares.amax(1))
        columns += squares.sum(0)
    row_norms, row_peaks = torch.cat(rows).sqrt_(), torch.cat(peaks).sqrt_()
    norm = sizes.norm(row_norms)
    if not math.isfinite(norm) or (second is None and row_peaks.max() >= sizes.SENTINEL):
        return None
    return Profile(row_norms, columns.sqrt_(), row_peaks, norm)


def excess_bounds(difference: Profile, noise: Profile) -> tuple[float, float]:
    """The overall ratio, and a ceiling for what `sizes.excess` would find."""
    overall = sizes.ratio(difference.norm, noise.norm)
    if overall in (0, math.inf):
        return overall, overall
    height, width = len(noise.rows), len(noise.columns)
    device = difference.rows.device
    rows = noise.rows.to(device).clamp(min=noise.norm / height**0.5)
    columns = noise.columns.to(device).clamp(min=noise.norm / width**0.5)
    return overall, max(
        overall,
        float((difference.rows / rows).max()) / sizes.allowance(width),
        float((difference.columns / columns).max()) / sizes.allowance(height),
        float((difference.peaks / rows).max()) * width**0.5 / sizes.allowance(1),
    )
