"""The grid of a hand-made quantisation, of which the user has named only the codes."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.quantisation.codes import Codes
from closecall.quantisation.grid import (
    PER_COLUMN,
    PER_ROW,
    PER_TENSOR,
    Block,
    Grid,
    Quantised,
    as_matrix,
)

_BLOCKS: tuple[Block, ...] = (
    PER_TENSOR,
    PER_ROW,
    PER_COLUMN,
    *((1, size) for size in (256, 128, 64, 32, 16)),
)
_MX_BLOCK: Block = (1, 32)
# So many weights, and elements of each, are enough to tell the grids apart.
_WEIGHTS_TRIED, _SAMPLE = 5, 2**16
# In steps. Three in four unrelated values are up to 0.37 from a grid.
_ON_GRID = 0.1
# The cost, in nats, of an error that is larger than the grid allows.
_UNEXPLAINED = 6
# Costs this close, in nats, are of steps that differ by 5%.
_AS_FINE = 0.05
# A float8 scale often leaves this much room above the largest value, which costs next to nothing.
_HEADROOM = 16


class _Misfit(NamedTuple):
    off_grid: bool
    cost: float
    # The share of errors that are larger than the grid allows.
    unexplained: float


def guess_grid(codes: Codes, weights: Iterable[tuple[Tensor, Tensor]]) -> Grid:
    """From originals and their quantised values. The weights vote, so a faulty one is outvoted."""
    grids = [Grid(codes, block, symmetric) for block in _BLOCKS for symmetric in (True, False)]
    grids += [Grid(codes, block, power_of_two=True) for block in (PER_TENSOR, PER_ROW)]
    if codes.name.startswith("float"):
        plain_cast = Grid(codes, PER_TENSOR, scale=torch.ones((), device="cpu"))
        grids += [Grid(codes, _MX_BLOCK, power_of_two=True), plain_cast]
    votes = Counter[Grid]()
    for _, (original, values) in zip(range(_WEIGHTS_TRIED), weights, strict=False):
        exact, held = as_matrix(original), as_matrix(values).to(original.device)
        misfits = {grid: _misfit(grid, exact, held) for grid in grids}
        best = min(misfits.values())
        # Float codes are equally fine under most scales. Only the smallest values tell them apart.
        near = (g for g, own in misfits.items() if own[:2] <= (best.off_grid, best.cost + _AS_FINE))
        votes[min(near, key=lambda grid: (misfits[grid].unexplained, misfits[grid].cost))] += 1
    return votes.most_common(1)[0][0] if votes else Grid(codes, PER_ROW)


def declared_weight(values: Tensor, grid: Grid) -> Quantised:
    """Room above the largest value does not show in the values. It only coarsens the smallest."""
    if not grid.codes.name.startswith("float8"):
        return Quantised(values, grid)
    matrix = as_matrix(values)
    smallest = Grid(grid.codes, PER_TENSOR).fitted(matrix).step(matrix.new_zeros(1, 1))
    return Quantised(values, grid, _HEADROOM * smallest)


def _misfit(grid: Grid, exact: Tensor, values: Tensor) -> _Misfit:
    """Best is a grid that the values lie on. Failing that, the finest that explains their error."""
    fitted = grid.fitted(values) if grid.scale is None else grid
    assert fitted.scale is not None
    # A symmetric quantiser may put the largest value on the lowest code, as on -8 for 7.
    lowest = dataclasses.replace(fitted, scale=fitted.scale * grid.codes.high / -grid.codes.low)
    off_grid = torch.minimum(
        *(((own.nearest(values) - values) / own.step(values)).abs() for own in (fitted, lowest))
    )
    sample = off_grid[values != 0][:_SAMPLE]
    off = float(sample.quantile(0.75)) if sample.numel() else 1.0
    step = fitted.step(values)
    unexplained = float(((values - exact).abs() > 0.55 * step).float().mean())
    cost = float(step.log().mean()) + _UNEXPLAINED * unexplained
    return _Misfit(off > _ON_GRID, cost, unexplained)
