"""A quantisation grid: codes, times a scale, plus an offset, for each block of a matrix."""

import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from closecall.quantisation.codes import Codes

# Rows and columns that share a scale. Zero stands for all of them.
Block = tuple[int, int]
PER_TENSOR: Block = (0, 0)
PER_ROW: Block = (1, 0)
PER_COLUMN: Block = (0, 1)


@dataclass(frozen=True, eq=False)
class Grid:
    codes: Codes
    block: Block
    symmetric: bool = True
    # The scales are powers of two, as in the MX formats.
    power_of_two: bool = False
    # One for each block, or for each element. None if they are chosen from the values.
    scale: Tensor | None = None
    offset: Tensor | None = None

    def __str__(self) -> str:
        rows, columns = self.block
        names = {PER_TENSOR: "per tensor", PER_ROW: "per channel", PER_COLUMN: "per input channel"}
        shared = f"in groups of {columns}" if rows == 1 else f"in blocks of {rows} x {columns}"
        return f"{self.codes.name} {names.get(self.block, shared)}"

    def fitted(self, matrix: Tensor) -> "Grid":
        """The finest grid of this kind that spans each block."""
        codes, blocks = self.codes, self.blocks(matrix, "replicate")
        # One axis at a time, which is several times faster.
        low, high = blocks.amin(3).amin(1), blocks.amax(3).amax(1)
        if self.symmetric:
            scale = torch.maximum(high, -low) / codes.high
        else:
            scale = (high - low) / (codes.high - codes.low)
        scale = scale.clamp(min=torch.finfo(torch.float32).tiny ** 0.5)
        scale = scale.log2().ceil().exp2() if self.power_of_two else scale
        offset = None if self.symmetric else low - codes.low * scale
        return dataclasses.replace(self, scale=scale, offset=offset)

    def of_rows(self, rows: slice, matrix: Tensor) -> "Grid":
        """The grid of `matrix[rows]`. It must have its scales."""
        height, _ = self.block_of(matrix)

        def part(values: Tensor | None) -> Tensor | None:
            if values is None or len(table := _table(values, self.block, matrix)) == 1:
                return values
            if len(table) == len(matrix):
                return table[rows]
            return table[torch.arange(*rows.indices(len(matrix)), device=table.device) // height]

        assert self.scale is not None
        block = (1 if len(_table(self.scale, self.block, matrix)) > 1 else 0), self.block[1]
        return Grid(self.codes, block, scale=part(self.scale), offset=part(self.offset))

    def nearest(self, matrix: Tensor) -> Tensor:
        spread = self._spread(matrix)
        return _values(self.codes.nearest(self._codes(matrix, *spread)), *spread)

    def clamped(self, matrix: Tensor) -> Tensor:
        spread = self._spread(matrix)
        return _values(self._codes(matrix, *spread), *spread)

    def step(self, matrix: Tensor) -> Tensor:
        """At least the gap between the two grid points around each value."""
        scale, offset = self._spread(matrix)
        if self.codes.spacing is None:
            return scale.abs().expand_as(matrix)
        return self.codes.spacing(self._codes(matrix, scale, offset)).mul_(scale.abs())

    def blocks(self, matrix: Tensor, padding: str = "constant") -> Tensor:
        """As [blocks down, rows, blocks across, columns]."""
        rows, columns = self.block_of(matrix)
        short = 0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows
        padded = functional.pad(matrix[None], short, padding)[0] if any(short) else matrix
        return padded.reshape(len(padded) // rows, rows, -1, columns)

    def block_of(self, matrix: Tensor) -> Block:
        rows, columns = (
            min(own or whole, whole) for own, whole in zip(self.block, matrix.shape, strict=True)
        )
        return rows, columns

    def _codes(self, matrix: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
        codes = matrix / scale if offset is None else (matrix - offset).div_(scale)
        return codes.nan_to_num_(0.0).clamp_(self.codes.low, self.codes.high)

    def _spread(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scale and the offset, in a shape that broadcasts over the matrix."""
        if self.scale is None:
            return self.fitted(matrix)._spread(matrix)
        offset = None if self.offset is None else per_element(self.offset, self.block, matrix)
        return per_element(self.scale, self.block, matrix), offset


def _values(codes: Tensor, scale: Tensor, offset: Tensor | None) -> Tensor:
    return codes.mul_(scale) if offset is None else codes.mul_(scale).add_(offset)


def _table(values: Tensor, block: Block, matrix: Tensor) -> Tensor:
    """As a matrix with one value for each block, unless there is one for each element."""
    if values.shape == matrix.shape:
        return values
    counts = [
        -(-whole // own) if own else 1 for own, whole in zip(block, matrix.shape, strict=True)
    ]
    return values.reshape(counts) if values.numel() > 1 else values.reshape(1, 1)


def per_element(values: Tensor, block: Block, matrix: Tensor) -> Tensor:
    """From one value for each block, in a shape that broadcasts over the matrix."""
    values = _table(values.detach().to(matrix), block, matrix)
    for axis, (own, whole) in enumerate(zip(block, matrix.shape, strict=True)):
        if 1 < values.shape[axis] < whole:
            values = values.repeat_interleave(own, axis).narrow(axis, 0, whole)
    return values


@functools.cache
def usual_error(codes: Codes) -> float:
    """The relative error that these codes give a row of a few thousand bell-shaped values."""
    values = torch.special.ndtri(torch.linspace(0, 1, 4098, device="cpu")[None, 1:-1])
    return float((Grid(codes, PER_ROW).nearest(values) - values).norm() / values.norm())


@dataclass(frozen=True, eq=False)
class Quantised:
    """A quantised weight, as its own library dequantises it."""

    values: Tensor
    # Over `as_matrix(values)`.
    grid: Grid
    # How far a value may be from its grid point for other reasons, such as a quantised scale.
    blur: Tensor | float = 0.0

    def blurred_by(self, other: "Quantised") -> "Quantised":
        """Against another quantisation, which gives the true original only to within its step."""
        if other.values.shape != self.values.shape:
            return self
        step = other.grid.step(as_matrix(other.values)).to(self.values.device)
        return dataclasses.replace(self, blur=self.blur + step)


def as_matrix(weight: Tensor) -> Tensor:
    """In float32, with a row for each output channel."""
    return weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1).float()
