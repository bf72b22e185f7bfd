"""Is a weight a sound quantisation of its original, and is its grid a good one?"""

from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.measure import sizes
from closecall.quantisation.codes import Codes
from closecall.quantisation.grid import Grid, Quantised, as_matrix, usual_error
from closecall.quantisation.mistakes import Misfit, find_mistake, where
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


@dataclass(frozen=True, eq=False)
class Soundness:
    verdict: Verdict
    cause: str | None
    # Relative errors: the weight's own, and that of the best plain grid of its format.
    error: float
    expected: float
    # The original, rounded to that best grid.
    control: Tensor
    # It is off the nearest grid points, without a pattern. Only its output can vouch for it.
    calibrated: bool = False


def check_weight(original: Tensor, weight: Quantised) -> Soundness:
    exact, values = as_matrix(original).to(weight.values.device), as_matrix(weight.values)
    known = weight.grid.scale is not None
    grid = weight.grid if known else weight.grid.fitted(values)
    nearest, step = grid.nearest(exact), grid.step(exact)
    control = grid.fitted(exact).nearest(exact)
    error, expected = (_relative(part - exact, exact) for part in (values, control))

    def found(verdict: Verdict, cause: str | None, calibrated: bool = False) -> Soundness:
        return Soundness(verdict, cause, error, expected, control.view_as(original), calibrated)

    # Half precision rounds the scale, the quotient and the product.
    slack = exact.abs().mul_(3 * precision_of(weight.values.dtype).roundoff).add_(weight.blur)
    if grid.offset is not None:
        slack += slack.amax(1, keepdim=True)
    if known:
        beyond = (values - exact).abs_().sub_((nearest - exact).abs_()).sub_(slack).div_(
            step
        ) - _TIE
    else:
        beyond = (values - grid.clamped(exact)).abs_().sub_(slack).div_(step) - _GUESSED
    strays = ~(beyond <= 0) & (values != nearest)
    share = int(strays.count_nonzero()) / strays.numel()
    if share:
        steps = ((values - nearest) / step).nan_to_num_(0.0, 0.0, 0.0)
        if cause := find_mistake(Misfit(exact, values, nearest, step, steps, grid)):
            return found(Verdict.DIFFERENT, cause)
        if share < _CALIBRATED and (far := beyond > 1).any():
            number = count(int(far.sum()), "value")
            return found(Verdict.DIFFERENT, f"{number} have a wrong code{where(far)}")
        own = max(_relative(nearest - exact, exact), _relative(slack, exact))
        if error > WITHIN_NOISE * own:
            return found(Verdict.DIFFERENT, f"its error is {error / own:.2g} times its grid's")
    if cause := wasted(grid, exact, nearest, control):
        return found(Verdict.IMPRECISE, cause)
    return found(Verdict.ROUNDING, None, share >= _CALIBRATED)


def wasted(grid: Grid, exact: Tensor, nearest: Tensor, control: Tensor) -> str | None:
    """Why a grid is far worse than its format allows. `control` is on the best grid of its kind."""
    error = nearest - exact
    # Values that happen to lie on the best grid do not make a usual one wasteful.
    best = max(_relative(control - exact, exact), usual_error(grid.codes) / 2)
    if _relative(error, exact) > WITHIN_NOISE * best:
        return describe_waste(grid, exact, _relative(error, exact) / best)
    if (typical := typical_error(error, exact)) > ruin_line(grid.codes):
        return f"an outlier stretches its {grid} grid: typical values are {typical:.0%} off"
    return None


def describe_waste(grid: Grid, exact: Tensor, times: float) -> str:
    clipped = grid.clamped(exact) - exact
    if 2 * sizes.norm(clipped) > sizes.norm(grid.nearest(exact) - exact):
        share = float((clipped.abs() > grid.step(exact)).float().mean())
        return f"its {grid} grid clips {share:.1%} of values: {times:.0f} times the error"
    return f"its {grid} grid is far wider than the values: {times:.0f} times the error"


def ruin_line(codes: Codes) -> float:
    usual = usual_error(codes)
    return max(min(IMPRECISE * usual, _RUINED), 2 * usual)


def typical_error(error: Tensor, exact: Tensor) -> float:
    """Of the median row or column. An outlier is in few of either, but rules the whole norm."""
    medians = []
    for axis in (axis for axis in (0, 1) if exact.shape[axis] >= sizes.STEADY_FROM):
        errors, values = (torch.linalg.vector_norm(part, dim=axis) for part in (error, exact))
        if values.any():
            medians.append(float((errors / values)[values > 0].median()))
    return max(medians, default=0.0)


def _relative(error: Tensor, exact: Tensor) -> float:
    return sizes.ratio(sizes.norm(error), sizes.norm(exact))
