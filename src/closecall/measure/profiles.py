"""Large tensors, reduced to a few numbers per row and column in one cache-sized pass.

A profile settles the plain cases at a fraction of the cost of `sizes`, which judges the rest.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.measure import sizes
from closecall.types.bits import CACHED_ELEMENTS, block_length, in_memory_order

_SHORT_ROW = 16
# So many of the rows with the highest peaks get a second look. They cost little beside the rest.
_SHARE_OF_PEAKS = 1 / 64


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


def is_large(*tensors: Tensor) -> bool:
    """Whether these are floats of one shape, and too many to work on all at once."""
    first = tensors[0]
    alike = all(t.is_floating_point() and t.shape == first.shape for t in tensors)
    return alike and first.numel() > CACHED_ELEMENTS


def profile(first: Tensor, second: Tensor | None = None) -> Profile | None:
    """Of `first - second`. None for small tensors, and for those with masks, NaN or infinity."""
    both = (first,) if second is None else (first, second)
    if not is_large(*both):
        return None
    width = sizes.row_length(first)
    rows, peaks, columns = [], [], sizes.wide(first.new_zeros(width))
    # Reductions along short rows, such as those of a 3 x 3 kernel, are not vectorised.
    along = 0 if width < _SHORT_ROW else 1
    for squares in _differences(both, width, turned=not along):
        rows.append(squares.square_().sum(along))
        peaks.append(squares.amax(along))
        columns += squares.sum(1 - along)
    row_norms, row_peaks = torch.cat(rows).sqrt_(), torch.cat(peaks).sqrt_()
    norm = sizes.norm(row_norms)
    if not math.isfinite(norm) or (second is None and row_peaks.max() >= sizes.SENTINEL):
        return None
    return Profile(row_norms, columns.sqrt_(), row_peaks, norm)


def norm_of_difference(first: Tensor, second: Tensor) -> float | None:
    """None where `profile` is."""
    if not is_large(first, second):
        return None
    blocks = _differences([in_memory_order(t, first) for t in (first, second)], 1)
    energy = float(torch.stack([block.ravel().dot(block.ravel()) for block in blocks]).sum())
    return energy**0.5 if math.isfinite(energy) else None


def _differences(both: Sequence[Tensor], width: int, turned: bool = False) -> Iterator[Tensor]:
    """Blocks of whole rows, in float64. Each is the caller's until it asks for the next."""
    height = max(block_length(both[0]) // width, 1)
    # The wider of the two is then subtracted as it is.
    ordered = sorted(both, key=Tensor.element_size)
    room = sizes.wide(both[0].new_empty(0))
    for block, *other in zip(*(t.reshape(-1, width).split(height) for t in ordered), strict=True):
        block = block.T if turned else block
        room = room if room.shape == block.shape else room.new_empty(block.shape)
        room.copy_(block)
        if other:
            room.sub_(sizes.wide(other[0].T if turned else other[0], room))
        yield room


def rows_apart(first: Tensor, second: Tensor, rows: Tensor) -> Tensor:
    """The distance in some of the rows that a profile counts."""
    width = sizes.row_length(first)
    chosen = (t.reshape(-1, width)[rows.to(t.device)] for t in (first, second))
    return sizes.distance(*chosen).to(rows.device)


def excess_bounds(
    difference: Profile,
    noise: Profile,
    in_rows: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
) -> tuple[float, float]:
    """The overall ratio, and a ceiling for what `sizes.excess` would find.

    `in_rows` gives the difference and at most the noise in some rows, which lowers the ceiling.
    """
    overall = sizes.ratio(difference.norm, noise.norm)
    if overall in (0, math.inf):
        return overall, overall
    height, width = len(noise.rows), len(noise.columns)
    device = difference.rows.device
    rows = noise.rows.to(device).clamp(min=noise.norm / height**0.5)
    columns = noise.columns.to(device).clamp(min=noise.norm / width**0.5)
    peaks = difference.peaks / rows * width**0.5
    if in_rows and (count := int(height * _SHARE_OF_PEAKS)):
        highest = peaks.topk(count).indices
        seen, own = in_rows(highest)
        lines = (rows[highest, None] / width**0.5).maximum(columns / height**0.5)
        peaks[highest] = (seen / lines.maximum(own)).amax(1)
    return overall, max(
        overall,
        float((difference.rows / rows).max()) / sizes.allowance(width),
        float((difference.columns / columns).max()) / sizes.allowance(height),
        float(peaks.max()) / sizes.allowance(1),
    )
