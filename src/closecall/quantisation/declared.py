"""The grid of a hand-made quantisation, of which the user has named only the codes."""

import dataclasses
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from closecall.quantisation.codes import Codes
from closecall.quantisation.grid import PER_COLUMN, PER_ROW, PER_TENSOR, Block, Grid, as_matrix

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


def guess_grid(codes: Codes, weights: Iterable[tuple[Tensor, Tensor]]) -> Grid:
    """From originals and their quantised values. The weights vote, so a faulty one is outvoted."""
    grids = [Grid(codes, block, symmetric) for block in _BLOCKS for symmetric in (True, False)]
    if codes.name.startswith("float"):
        grids.append(Grid(codes, _MX_BLOCK, power_of_two=True))
    votes = Counter[Grid]()
    for _, (original, values) in zip(range(_WEIGHTS_TRIED), weights, strict=False):
        exact, held = as_matrix(original), as_matrix(values).to(original.device)
        votes[min(grids, key=lambda grid: _misfit(grid, exact, held))] += 1
    return votes.most_common(1)[0][0] if votes else Grid(codes, PER_ROW)


def _misfit(grid: Grid, exact: Tensor, values: Tensor) -> tuple[float, float]:
    """Best is a grid that the values lie on. Failing that, the finest that explains their error."""
    fitted = grid.fitted(values)
    assert fitted.scale is not None
    # A symmetric quantiser may put the largest value on the lowest code, as on -8 for 7.
    lowest = dataclasses.replace(fitted, scale=fitted.scale * grid.codes.high / -grid.codes.low)
    off_grid = torch.minimum(
        *(((own.nearest(values) - values) / own.step(values)).abs() for own in (fitted, lowest))
    )
    sample = off_grid[values != 0][:_SAMPLE]
    off = float(sample.quantile(0.75)) if sample.numel() else 1.0
    step = fitted.step(values)
    cost = step.log() + _UNEXPLAINED * ((values - exact).abs() > 0.55 * step)
    return float(off > _ON_GRID), float(cost.mean())
