"""Two tensors of one shape, and the sums that describe how they differ."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from closecall.judge.weights.blocks import (
    BLOCK,
    LONGEST_AXIS,
    Array,
    cast_roundoff,
    doubles,
    equal_values,
    pieces,
    shared_dtype,
)


@dataclass
class Sums:
    """Over the elements that are finite on both sides."""

    total: float = 0.0
    energy: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def add(self, values: Array) -> None:
        self.total += float(values.sum())
        self.energy += float(values @ values)
        self.low, self.high = min(self.low, values.min()), max(self.high, values.max())

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)


@dataclass
class Pair:
    """Both tensors are read in the coarser dtype, so that a cast does not hide other damage."""

    reference: Tensor
    candidate: Tensor
    changed: int = 0
    # Changed elements that the candidate holds as zero, as NaN and as infinity.
    zeroed: int = 0
    nans: int = 0
    infinities: int = 0
    finite: int = 0
    # Changed elements that are not finite in the reference.
    made_finite: int = 0
    product: float = 0.0
    before: Sums = field(default_factory=Sums)
    after: Sums = field(default_factory=Sums)
    gap: Sums = field(default_factory=Sums)

    def __post_init__(self) -> None:
        self.dtype = shared_dtype(self.reference.dtype, self.candidate.dtype)
        self.roundoff = cast_roundoff(self.dtype)
        self.numel = self.reference.numel()
        for old, new in self.blocks():
            changed = ~equal_values(old, new)
            self.changed += int(np.count_nonzero(changed))
            self.zeroed += int(np.count_nonzero(changed & (new == 0)))
            if not (finite := np.isfinite(old) & np.isfinite(new)).all():
                self.nans += int(np.count_nonzero(changed & np.isnan(new)))
                self.infinities += int(np.count_nonzero(changed & np.isinf(new)))
                self.made_finite += int(np.count_nonzero(changed & ~np.isfinite(old)))
                old, new = old[finite], new[finite]
            if len(old):
                self.finite += len(old)
                self.product += float(old @ new)
                self.before.add(old)
                self.after.add(new)
                self.gap.add(new - old)

    def blocks(self) -> Iterator[tuple[Array, Array]]:
        for old, new in zip(pieces(self.reference), pieces(self.candidate), strict=True):
            yield doubles(old, self.dtype).ravel(), doubles(new, self.dtype).ravel()

    def rows(self, axis: int) -> Iterator[tuple[Array, Array]]:
        """Blocks of whole slices along `axis`, one slice to a row."""
        old, new = self.reference.movedim(axis, 0), self.candidate.movedim(axis, 0)
        width = self.numel // len(old)
        step = max(1, BLOCK // width)
        for at in range(0, len(old), step):
            yield (
                doubles(old[at : at + step], self.dtype).reshape(-1, width),
                doubles(new[at : at + step], self.dtype).reshape(-1, width),
            )

    @property
    def axes(self) -> list[int]:
        """The axes along which `rows` is affordable."""
        return [
            axis
            for axis, length in enumerate(self.reference.shape)
            if length > 1 and max(length, self.numel // length) <= LONGEST_AXIS
        ]

    @property
    def scale(self) -> float:
        """RMS of the reference."""
        return math.sqrt(self.before.energy / max(self.finite, 1))

    @property
    def difference(self) -> float | None:
        if (
            self.nans
            or self.infinities
            or self.made_finite
            or not 0 < self.before.energy < math.inf
        ):
            return None
        return math.sqrt(self.gap.energy / self.before.energy)

    def spread(self, sums: Sums) -> float:
        """The sum of squares about the mean."""
        return max(sums.energy - sums.total * sums.total / max(self.finite, 1), 0.0)

    @property
    def covariance(self) -> float:
        return self.product - self.before.total * self.after.total / max(self.finite, 1)

    @property
    def correlation(self) -> float | None:
        if self.before.low >= self.before.high or self.after.low >= self.after.high:
            return None
        spread = math.sqrt(self.spread(self.before)) * math.sqrt(self.spread(self.after))
        return self.covariance / spread if 0 < spread < math.inf else 0.0
