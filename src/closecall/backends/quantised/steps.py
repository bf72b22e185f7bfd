"""Step by step: a layer's real output, against what floats make of its own real input."""

from dataclasses import dataclass

import torch
from torch import Tensor

from closecall.backends.quantised.model import Call
from closecall.judge.accuracy import IMPRECISE, WITHIN_NOISE
from closecall.measure import sizes
from closecall.quantisation.grid import Grid, as_matrix
from closecall.quantisation.soundness import describe_waste, ruin_line, typical_error
from closecall.types.finding import Verdict
from closecall.types.precision import FLOAT32, coarsest, precision_of

# A sound quantiser's error is its grid's to within a tenth, and truncation doubles it.
_BEYOND_THE_GRID = 1.5
# A static range is set for other inputs than these, and 7 bits may be in use: together 8 times.
_WASTEFUL_RANGE = 10


@dataclass(frozen=True, eq=False)
class Step:
    verdict: Verdict
    cause: str | None
    # Against the float step with the original weight: the output, its error, and a control's error.
    size: float
    error: Tensor
    expected: Tensor
    # Whether the quantised weight does this input more harm than rounding to nearest would.
    worse_than_nearest: bool


def check_step(
    call: Call, values: Tensor | None, original: Tensor | None, control: Tensor | None
) -> Step:
    """`values` is the dequantised weight, and `control` the original on the best plain grid."""
    layer, output = call.layer, call.output.detach().float()
    input = call.input.float() if call.input.is_floating_point() else call.input

    def through(input: Tensor, weight: Tensor | None) -> Tensor:
        return call.in_floats(input, None if weight is None else weight.float()).float()

    meant = through(input, values)
    exact, rounded = (meant if w is None else through(input, w) for w in (original, control))
    own, best = meant, meant
    if layer.inputs:
        own, best = (through(on_grid, values) for on_grid in _on_grids(layer.inputs, input))
    before_output = own
    if layer.outputs:
        own, best = _on_grids(layer.outputs, own)[0], _on_grids(layer.outputs, best)[1]
    verdict, cause = _ruling(call, values, output, meant, own, best, before_output)
    allowed = _with_luck(meant) * sizes.norm(rounded - exact)
    return Step(
        verdict,
        cause,
        sizes.norm(exact),
        output - exact,
        (rounded - exact) + (best - meant),
        sizes.norm(meant - exact) > allowed,
    )


def _ruling(
    call: Call,
    values: Tensor | None,
    output: Tensor,
    meant: Tensor,
    own: Tensor,
    best: Tensor,
    before_output: Tensor,
) -> tuple[Verdict, str | None]:
    """`meant` has float activations, `own` is on the layer's grids, and `best` on the best ones."""
    layer, size = call.layer, sizes.norm(meant)
    if output.shape != meant.shape:
        return Verdict.DIFFERENT, f"it returns shape {list(output.shape)}, not {list(meant.shape)}"
    error, of_grids = sizes.norm(output - meant), sizes.norm(own - meant)
    if not error <= _with_luck(meant) * of_grids + _arithmetic(call, values, size):
        slope = float((output * meant).sum() / meant.square().sum())
        if sizes.norm(output - slope * meant) < error / 2:
            return (
                Verdict.DIFFERENT,
                f"its output is {slope:.3g} times what its weight gives, so a scale is wrong",
            )
        if of_grids:
            return Verdict.DIFFERENT, (
                f"its activations are {error / of_grids:.2g} times as far off as their grid "
                "explains, so their rounding, scale or zero point is wrong"
            )
        return Verdict.DIFFERENT, f"its output is {error / size:.2g} off what its own weight gives"
    grids = [(layer.inputs, call.input.float(), "input"), (layer.outputs, before_output, "output")]
    used = [(grid, _tokens(tensor), end) for grid, tensor, end in grids if grid]
    if not used or not error:
        return Verdict.ROUNDING, None
    grid, tensor, end = max(used, key=lambda use: _own_error(use[0], use[1]))
    times = sizes.ratio(of_grids, sizes.norm(best - meant))
    if times > _WASTEFUL_RANGE and error > ruin_line(grid.codes) * size / WITHIN_NOISE:
        return Verdict.IMPRECISE, f"at its {end}, {describe_waste(grid, tensor, times)}"
    if (typical := typical_error(_tokens(output - meant), _tokens(meant))) > ruin_line(grid.codes):
        return Verdict.IMPRECISE, (
            f"an outlier stretches the {grid} grid of its {end}, "
            f"which leaves typical outputs {typical:.0%} off"
        )
    return Verdict.ROUNDING, None


def _arithmetic(call: Call, values: Tensor | None, size: float) -> float:
    """What float arithmetic may add, from the size of the terms that the layer sums."""
    dtypes = (call.input.dtype, call.output.dtype, *([] if values is None else [values.dtype]))
    precision = coarsest((FLOAT32, call.layer.precision or FLOAT32, *map(precision_of, dtypes)))
    if values is not None and call.input.is_floating_point():
        terms = sizes.norm(call.input.float()) * sizes.norm(values.float())
        size = max(size, terms / (values.numel() / len(as_matrix(values))) ** 0.5)
    return (WITHIN_NOISE if precision.is_half else IMPRECISE) * precision.roundoff * size


def _with_luck(output: Tensor) -> float:
    """Few numbers are far off by chance."""
    return float(_BEYOND_THE_GRID + WITHIN_NOISE / max(output.numel(), 1) ** 0.5)


def _tokens(tensor: Tensor) -> Tensor:
    """A matrix with a row for each token, or for each image and channel."""
    return tensor.reshape(-1, tensor.shape[2:].numel() if tensor.ndim > 3 else tensor.shape[-1])


def _on_grids(grid: Grid, tensor: Tensor) -> tuple[Tensor, Tensor]:
    """On the layer's own grid, and on the best one of its kind."""
    matrix = _tokens(tensor)
    best = grid.fitted(matrix).nearest(matrix)
    own = best if grid.scale is None else grid.nearest(matrix)
    return own.view_as(tensor), best.view_as(tensor)


def _own_error(grid: Grid, matrix: Tensor) -> float:
    return float(torch.nan_to_num((grid.nearest(matrix) - matrix).norm() / matrix.norm()))
