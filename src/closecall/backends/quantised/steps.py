"""Step by step: a layer's real output, against what floats make of its own real input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.backends.quantised.model import Call
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.measure import sizes
from closecall.quantisation.grid import Grid
from closecall.quantisation.soundness import describe_waste, ruin_line, typical_error
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT32, coarsest, precision_of

# A sound quantiser's error is its grid's to within a tenth, and truncation doubles it.
BEYOND_THE_GRID = 1.5
# A static range is set for other inputs than these, and 7 bits may be in use: together 8 times.
_WASTEFUL_RANGE = 10
# Rounding has no direction. At this mean cosine, one direction holds half of each token's error.
_ALIGNED = 0.7


@dataclass(frozen=True, eq=False)
class Step:
    verdict: Verdict
    cause: str | None
    # Against the float step with the original weight: the output, its error, and a control's error.
    size: float
    error: Tensor
    expected: Tensor
    # The harm that the quantised weight does this input, over that of rounding to nearest.
    times_nearest: float
    # What chance can add to that among so few outputs.
    luck: float


class _Outputs(NamedTuple):
    """A layer's real output, and what floats make of its real input and its dequantised weight."""

    real: Tensor
    unrounded: Tensor
    on_own_grids: Tensor
    on_best_grids: Tensor
    # What its own output grid is given.
    before_output_grid: Tensor


def check_step(
    call: Call, values: Tensor | None, original: Tensor | None, control: Tensor | None
) -> Step:
    """`values` is the dequantised weight, and `control` the original on the best plain grid."""
    layer = call.layer
    input = call.input.float() if call.input.is_floating_point() else call.input

    def through(input: Tensor, weight: Tensor | None) -> Tensor:
        return call.in_floats(input, None if weight is None else weight.float()).float()

    own = best = unrounded = through(input, values)
    exact, rounded = (unrounded if w is None else through(input, w) for w in (original, control))
    if layer.inputs:
        own_input, best_input = _on_grids(layer.inputs, input)
        own = through(own_input, values)
        best = own if own_input is best_input else through(best_input, values)
    before_output_grid = own
    if layer.outputs:
        own, best = _on_grids(layer.outputs, own)[0], _on_grids(layer.outputs, best)[1]
    outputs = _Outputs(call.output.detach().float(), unrounded, own, best, before_output_grid)
    verdict, cause = Verdict.DIFFERENT, _mistake(call, values, outputs)
    cause = cause or _pattern(call, values, outputs, lambda shift: through(input + shift, values))
    if cause is None:
        cause = _waste(call, outputs)
        verdict = Verdict.IMPRECISE if cause else Verdict.ROUNDING
    error = outputs.real - exact if outputs.real.shape == exact.shape else exact
    times = sizes.ratio(sizes.norm(unrounded - exact), sizes.norm(rounded - exact))
    expected = (rounded - exact) + (best - unrounded)
    return Step(verdict, cause, sizes.norm(exact), error, expected, times, _luck(exact))


def beyond_rounding(first: Tensor, second: Tensor) -> float:
    """Their relative difference, or zero if another order of float arithmetic explains it."""
    precision = precision_of(first.dtype)
    limit = (WITHIN_NOISE if precision.is_half else IMPRECISE**2) * precision.roundoff
    error = sizes.relative(sizes.distance(first, second), first)
    return error if error > limit else 0.0


def _mistake(call: Call, values: Tensor | None, outputs: _Outputs) -> str | None:
    """How the layer fails to do what its own weight and grids say."""
    real, unrounded, size = outputs.real, outputs.unrounded, sizes.norm(outputs.unrounded)
    if real.shape != unrounded.shape:
        return f"it returns shape {list(real.shape)}, not {list(unrounded.shape)}"
    error, of_grids = sizes.norm(real - unrounded), sizes.norm(outputs.on_own_grids - unrounded)
    if error <= (BEYOND_THE_GRID + _luck(real)) * of_grids + _arithmetic(call, values, size):
        return None
    slope = _slope(real, unrounded)
    if sizes.norm(real - slope * unrounded) < error / 2:
        return _wrong_scale(slope)
    if of_grids:
        return (
            f"its activations are {error / of_grids:.2g} times as far off as their grid "
            "explains, so their rounding, scale or zero point is wrong"
        )
    return f"its output is {sizes.ratio(error, size):.2g} off what its own weight gives"


def _pattern(
    call: Call, values: Tensor | None, outputs: _Outputs, shifted: Callable[[float], Tensor]
) -> str | None:
    """A mistake that is smaller than the noise, but is the same in every token.

    `shifted` gives the float result of the layer's input plus a number.
    """
    grids = [grid for grid in (call.layer.inputs, call.layer.outputs) if grid]
    dynamic = any(grid.scale is None for grid in grids)
    # Only a static grid is known well enough to take its noise out.
    wanted = outputs.unrounded if dynamic else outputs.on_own_grids
    error = outputs.real - wanted
    if sizes.norm(error) <= _arithmetic(call, values, sizes.norm(wanted)) / 2:
        return None
    if _tokens(error).shape[1] < sizes.STEADY_FROM or (dynamic and not _is_dense(call.input)):
        return None
    # A grid that loses much of a typical token rounds it towards zero, which looks like a scale.
    lost = _tokens(outputs.on_own_grids - wanted).norm(dim=1) / _tokens(wanted).norm(dim=1)
    if lost.nanmedian() > 1 / WITHIN_NOISE:
        return None
    if abs(_mean_cosine(error, wanted)) > _ALIGNED:
        return _wrong_scale(_slope(outputs.real, wanted))
    if not (dynamic and call.layer.inputs):
        return None
    change = shifted(float(call.input.abs().median()) / WITHIN_NOISE) - wanted
    cosine = _mean_cosine(error, change)
    # Values far below one step all round to zero, which shifts them too, and by all that they are.
    if abs(cosine) > _ALIGNED and sizes.norm(error) < sizes.norm(change):
        way = "up" if cosine > 0 else "down"
        return f"its inputs are all moved {way}, so their rounding or their zero point is wrong"
    return None


def _slope(real: Tensor, wanted: Tensor) -> float:
    return float((real * wanted).sum() / wanted.square().sum())


def _wrong_scale(slope: float) -> str:
    return f"its output is {slope:.4g} times what its weight gives, so a scale is wrong"


def _mean_cosine(first: Tensor, second: Tensor) -> float:
    first, second = _tokens(first), _tokens(second)
    lengths = first.norm(dim=1) * second.norm(dim=1)
    return float(((first * second).sum(1) / lengths).nan_to_num(0.0).mean())


def _is_dense(input: Tensor) -> bool:
    """If a few values rule a token, their rounding errors do scale its whole output."""
    squares = _tokens(input).double().square()
    counts = squares.sum(1).square() / squares.square().sum(1)
    return bool(counts.nanmedian() >= sizes.STEADY_FROM)


def _waste(call: Call, outputs: _Outputs) -> str | None:
    """How a grid for the layer's activations is far worse than its format allows."""
    ends = (
        (call.layer.inputs, call.input, "input"),
        (call.layer.outputs, outputs.before_output_grid, "output"),
    )
    used = [(grid, _tokens(tensor.float()), end) for grid, tensor, end in ends if grid]
    unrounded, error = outputs.unrounded, outputs.real - outputs.unrounded
    if not used or not error.any():
        return None
    grid, tensor, end = max(used, key=lambda use: _own_error(*use[:2])) if used[1:] else used[0]
    own, best = (sizes.norm(o - unrounded) for o in (outputs.on_own_grids, outputs.on_best_grids))
    matters = sizes.norm(error) > ruin_line(grid.codes) * sizes.norm(unrounded) / WITHIN_NOISE
    if matters and (times := sizes.ratio(own, best)) > _WASTEFUL_RANGE:
        return f"at its {end}, {describe_waste(grid, tensor, times)}"
    if (typical := typical_error(_tokens(error), _tokens(unrounded))) > ruin_line(grid.codes):
        return (
            f"an outlier stretches the {grid} grid of its {end}, "
            f"which leaves typical outputs {typical:.0%} off"
        )
    return None


def _arithmetic(call: Call, values: Tensor | None, size: float) -> float:
    """What float arithmetic may add, from the size of the terms that the layer sums."""
    dtypes = (call.input.dtype, call.output.dtype, *([] if values is None else [values.dtype]))
    precision = coarsest((FLOAT32, call.layer.precision or FLOAT32, *map(precision_of, dtypes)))
    if values is not None and call.input.is_floating_point():
        terms = sizes.norm(call.input.float()) * sizes.norm(values.float())
        size = max(size, terms / (values.numel() / len(values)) ** 0.5)
    return (WITHIN_NOISE if precision.is_half else IMPRECISE) * precision.roundoff * size


def _luck(output: Tensor) -> float:
    """How much larger than usual the error of so few numbers may be by chance."""
    return float(WITHIN_NOISE / max(output.numel(), 1) ** 0.5)


def _tokens(tensor: Tensor) -> Tensor:
    """A matrix with a row for each token, or for each image and channel."""
    tensor = torch.atleast_1d(tensor)
    return tensor.reshape(-1, tensor.shape[2:].numel() if tensor.ndim > 3 else tensor.shape[-1])


def _on_grids(grid: Grid, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """On the layer's own grid, and on the best one of its kind."""
    matrix = _tokens(tensor)
    best = grid.fitted(matrix).nearest(matrix).view_as(tensor)
    return best if grid.scale is None else grid.nearest(matrix).view_as(tensor), best


def _own_error(grid: Grid, matrix: Tensor) -> float:
    return float(torch.nan_to_num((grid.nearest(matrix) - matrix).norm() / matrix.norm()))
