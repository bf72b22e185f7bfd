"""Scales that SmoothQuant and AWQ move between a weight and its neighbours before they quantise."""

from typing import NamedTuple

from torch import Tensor

from closecall.quantisation.grid import Quantised, as_matrix
from closecall.quantisation.soundness import Soundness, check_weight
from closecall.types.finding import Verdict

_ROUNDS = 4
# Factors that vary by less than this are one factor. Smoothing spreads them by 10% and more.
UNIFORM = 0.02


class Scales(NamedTuple):
    """What was quantised is the original times these factors, one for each row and column."""

    rows: Tensor
    columns: Tensor

    def applied(self, original: Tensor) -> Tensor:
        return (self.rows * as_matrix(original) * self.columns).reshape(original.shape)


def check_smoothed(original: Tensor, weight: Quantised) -> tuple[Scales, Soundness] | None:
    """None unless the weight is a sound quantisation of the original times some scales."""
    if (scales := _fit_scales(original, weight)) is None:
        return None
    sound = check_weight(scales.applied(original.to(weight.values.device)), weight)
    return None if sound.verdict is Verdict.DIFFERENT else (scales, sound)


def _fit_scales(original: Tensor, weight: Quantised) -> Scales | None:
    """By alternating least squares. None if a single factor fits as well."""
    exact, values = as_matrix(original).to(weight.values.device), as_matrix(weight.values)
    grid = weight.grid if weight.grid.scale is not None else weight.grid.fitted(values)
    step = grid.step(values)
    trust = (step / step.median()).clamp(min=0.1) ** -2
    overlap, energy = trust * values * exact, trust * exact.square()
    rows = exact.new_ones(len(exact), 1)
    for _ in range(_ROUNDS):
        columns = (rows.T @ overlap / (rows.T.square() @ energy)).nan_to_num(1.0)
        rows = (overlap @ columns.T / (energy @ columns.T.square())).nan_to_num(1.0)
    noise = trust * (values - rows * exact * columns).square()
    # How far the factors would scatter if they were all the same.
    row_noise = (noise.mean(1, True) / (energy @ columns.T.square())).nan_to_num().median().sqrt()
    column_noise = (noise.mean(0, True) / (rows.T.square() @ energy)).nan_to_num().median().sqrt()
    vary = [
        float(factors.std().nan_to_num())
        > max(UNIFORM * float(factors.mean().abs()), 4 * float(scatter))
        for factors, scatter in ((rows, row_noise), (columns, column_noise))
    ]
    if not any(vary):
        return None
    if not vary[0]:
        rows, columns = rows.new_ones(rows.shape), columns * rows.median()
    elif not vary[1]:
        rows, columns = rows * columns.median(), columns.new_ones(columns.shape)
    return Scales(rows, columns)
