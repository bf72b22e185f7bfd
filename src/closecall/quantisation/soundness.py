"""Is a weight a sound quantisation of its original, and is its grid a good one?"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.measure import sizes
from closecall.quantisation.codes import Codes
from closecall.quantisation.grid import Grid, Quantised, as_matrix, usual_error
from closecall.quantisation.mistakes import Misfit, find_mistake, where
from closecall.types.bits import block_length
from closecall.types.finding import Verdict
from closecall.types.precision import precision_of
from closecall.types.wording import count

# In steps of the grid. A quantiser's own arithmetic moves a near-tie by less than the first. A grid
# that had to be guessed from the values may be finer than the real one by the second.
_TIE, _GUESSED = 0.02, 0.6
# Calibrated methods move at least 5% of the weights off their nearest grid point. Fewer are strays.
_CALIBRATED = 0.02
# With this error, a typical row or column has lost most of what it held, whatever the format.
_RUINED = 0.5
# A row this far below the median one may round to zero, since its scale has a floor.
_DEAD_ROW = 0.01
# Wider codes hold a bias for a sum of integers, whose scale is not free to be chosen.
_WIDEST_FREE_CODE = 2**16


@dataclass(frozen=True, eq=False)
class Soundness:
    verdict: Verdict
    cause: str | None
    # Relative errors: the weight's own, and that of the best plain grid of its format.
    error: float
    expected: float
    # That of the nearest points of its own grid.
    of_grid: float
    # The original, rounded to that best grid.
    control: Tensor
    # It is off the nearest grid points, without a pattern. Only its output can vouch for it.
    calibrated: bool = False


class _Survey(NamedTuple):
    """The relative errors of the weight, of its own grid and of the best one."""

    error: float
    of_grid: float
    expected: float
    # Its own grid's error in the median row or column.
    typical: float
    control: Tensor
    # Some value is not on the grid point that is nearest to its original.
    has_strays: bool
    row_norms: Tensor


def check_weight(original: Tensor, weight: Quantised) -> Soundness:
    exact, values = as_matrix(original).to(weight.values.device), as_matrix(weight.values)
    grid = weight.grid if weight.grid.scale is not None else weight.grid.fitted(values)
    survey = _survey(exact, values, grid, weight.blur)

    def found(verdict: Verdict, cause: str | None, calibrated: bool = False) -> Soundness:
        control = survey.control.view(original.shape)
        return Soundness(
            verdict, cause, survey.error, survey.expected, survey.of_grid, control, calibrated
        )

    share, cause = _strays(exact, weight, grid, survey) if survey.has_strays else (0.0, None)
    if cause := cause or _lost_rows(values, grid, survey):
        return found(Verdict.DIFFERENT, cause)
    if cause := _waste(exact, grid, survey):
        return found(Verdict.IMPRECISE, cause)
    return found(Verdict.ROUNDING, None, share >= _CALIBRATED)


def summary_of(fault: Verdict) -> str:
    if fault is Verdict.IMPRECISE:
        return "The quantisation is sound, but a grid wastes most of its precision."
    return "A layer is quantised wrongly."


def _survey(exact: Tensor, values: Tensor, grid: Grid, blur: Tensor | float) -> _Survey:
    """All that most weights need, in blocks of rows that stay in the cache."""
    best, control = grid.fitted(exact), exact.new_empty(exact.shape)
    blur = torch.as_tensor(blur, device=exact.device).expand_as(exact)
    # Norms of each row, and squared norms of each column.
    rows, columns = exact.new_empty(4, len(exact)), exact.new_zeros(2, exact.shape[1])
    height, has_strays = max(block_length(exact) // exact.shape[1], 1), False
    for part in (slice(start, start + height) for start in range(0, len(exact), height)):
        original, own = exact[part].contiguous(), grid.of_rows(part, exact)
        control[part] = best.of_rows(part, exact).nearest(original)
        error, of_grid = values[part] - original, own.nearest(original).sub_(original)
        for index, matrix in enumerate((original, error, of_grid, control[part] - original)):
            rows[index, part] = vector_norm(matrix, dim=1)
        columns[0] += original.square().sum(0)
        columns[1] += of_grid.square().sum(0)
        if not has_strays:
            beyond = error.abs_().sub_(of_grid.abs_()).sub_(blur[part])
            # Most blocks have no value that is further off than its nearest grid point.
            has_strays = not (beyond.max() <= 0 or beyond.div_(own.step(original)).max() <= _TIE)
    size, *errors = map(sizes.norm, rows)
    medians = (_median_ratio(rows[2], rows[0]), _median_ratio(*columns.sqrt().flip(0)))
    steady = [m for m, n in zip(medians, exact.shape[::-1], strict=True) if n >= sizes.STEADY_FROM]
    own_error, of_own_grid, expected = (sizes.ratio(error, size) for error in errors)
    typical = max(steady, default=0.0)
    return _Survey(own_error, of_own_grid, expected, typical, control, has_strays, rows[0])


def _strays(
    exact: Tensor, weight: Quantised, grid: Grid, survey: _Survey
) -> tuple[float, str | None]:
    """The share of values that are off their nearest grid point, and the mistake that shows."""
    values, nearest, step = as_matrix(weight.values), grid.nearest(exact), grid.step(exact)
    # Half precision rounds the scale, the quotient and the product.
    slack = exact.abs().mul_(3 * precision_of(weight.values.dtype).roundoff).add_(weight.blur)
    if grid.offset is not None:
        slack += slack.amax(1, keepdim=True)
    if weight.grid.scale is not None:
        distance, allowed = (values - exact).abs_().sub_((nearest - exact).abs_()), _TIE
    else:
        distance, allowed = (values - grid.clamped(exact)).abs_(), _GUESSED
    beyond = distance.sub_(slack).div_(step).sub_(allowed)
    strays = ~(beyond <= 0) & (values != nearest)
    share = int(strays.count_nonzero()) / exact.numel()
    if not share:
        return share, None
    steps = (values - nearest).div_(step).nan_to_num_(0.0, 0.0, 0.0)
    # Where the slack is several steps, a distance within it says nothing.
    steps.masked_fill_(~strays & (slack > step), 0.0)
    # Half-precision originals often lie exactly between two grid points, and either is right.
    steps.masked_fill_(values - exact == exact - nearest, 0.0)
    if cause := find_mistake(Misfit(exact, values, nearest, step, steps, grid)):
        return share, cause
    if share < _CALIBRATED and (far := beyond > 1).any():
        return share, f"{count(int(far.sum()), 'value')} have a wrong code{where(far)}"
    own = max(survey.of_grid, sizes.ratio(sizes.norm(slack), sizes.norm(exact)))
    if survey.error > WITHIN_NOISE * own:
        return share, f"its error is {sizes.ratio(survey.error, own):.2g} times its grid's"
    return share, None


def _lost_rows(values: Tensor, grid: Grid, survey: _Survey) -> str | None:
    """With a scale of zero, zero is the nearest grid point of every value."""
    if grid.block[0] != 1:
        return None
    alive = survey.row_norms > _DEAD_ROW * survey.row_norms.median()
    lost = alive & (vector_norm(values, dim=1) == 0)
    if not lost.any():
        return None
    return f"all values are zero in {count(int(lost.sum()), 'row')}, as if never written"


def _waste(exact: Tensor, grid: Grid, survey: _Survey) -> str | None:
    """Why a grid is far worse than its format allows."""
    if grid.codes.high > _WIDEST_FREE_CODE:
        return None
    # Values that happen to lie on the best grid do not make a usual one wasteful.
    best = max(survey.expected, usual_error(grid.codes) / 2)
    if survey.of_grid > WITHIN_NOISE * best:
        return describe_waste(grid, exact, survey.of_grid / best)
    if survey.typical > ruin_line(grid.codes):
        return f"an outlier stretches its {grid} grid: typical values are {survey.typical:.0%} off"
    return None


def describe_waste(grid: Grid, exact: Tensor, times: float) -> str:
    clipped = grid.clamped(exact) - exact
    if 2 * sizes.norm(clipped) > sizes.norm(grid.nearest(exact) - exact):
        lost = f"{int((clipped.abs() > grid.step(exact)).sum()):,} of {exact.numel():,} values"
        return f"its {grid} grid clips {lost}: {times:.0f} times the error"
    return f"its {grid} grid is far wider than the values: {times:.0f} times the error"


def ruin_line(codes: Codes) -> float:
    """The typical relative error from which a grid of these codes counts as ruined."""
    usual = usual_error(codes)
    return max(min(IMPRECISE * usual, _RUINED), 2 * usual)


def typical_error(error: Tensor, exact: Tensor) -> float:
    """Of the median row or column. An outlier is in few of either, but rules the whole norm."""
    axes = (axis for axis in (0, 1) if exact.shape[axis] >= sizes.STEADY_FROM)
    norms = ((vector_norm(error, dim=axis), vector_norm(exact, dim=axis)) for axis in axes)
    return max((_median_ratio(*pair) for pair in norms), default=0.0)


def _median_ratio(errors: Tensor, values: Tensor) -> float:
    return float((errors / values)[values > 0].median()) if values.any() else 0.0
