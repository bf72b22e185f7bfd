"""Patterns in a quantised weight's error that no sound method leaves, each with its cause.

A calibrated method such as GPTQ also moves weights off their nearest grid points, but without a
pattern: its moves depend on neither a weight's size nor its sign.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.quantisation.grid import Grid
from closecall.types.wording import count

# Shares of the error's energy that a pattern explains. GPTQ's stay below a third of the first.
_FAINT, _CLEAR = 0.015, 0.5
# Six standard deviations, squared.
_NOT_CHANCE = 36
# A block's pattern must stand this far, squared, above the rest of its error. Chance does that
# once in 1e11 blocks of 32.
_BLOCK_NOT_CHANCE = 100
# Clipping and half-precision scales break a rounding mode's rule for fewer values than this.
_EXCEPTIONS = 0.03
# Below this cosine, two weights have nothing to do with each other. Two bits give about 0.9.
RELATED = 0.6


class Misfit(NamedTuple):
    """Matrices. `steps` is the distance from the nearest grid point, in steps of the grid."""

    original: Tensor
    values: Tensor
    nearest: Tensor
    step: Tensor
    steps: Tensor
    grid: Grid


def find_mistake(misfit: Misfit) -> str | None:
    if broken := int((~misfit.values.isfinite()).sum()):
        return f"{count(broken, 'value')} are NaN or infinite, so a scale is"
    if not misfit.values.any():
        return "every value is zero, so the scales or the codes were never written"
    if wrapped := _wrapped(misfit):
        return wrapped
    share, cause = max(_whole_tensor(misfit))
    significant = share * misfit.steps.numel() > _NOT_CHANCE
    if share > _CLEAR and significant and cosine(misfit.values, misfit.original) > RELATED:
        return cause
    for local in (_order, _axis, _blocks):
        if found := local(misfit):
            return found
    return cause if share > _FAINT and significant else None


def _whole_tensor(misfit: Misfit) -> Iterator[tuple[float, str]]:
    steps, original = misfit.steps, misfit.original
    shift = float(steps.mean())
    if abs(shift) < 0.75:
        cause = f"it rounds {'down' if shift < 0 else 'up'}, not to the nearest code"
    else:
        cause = f"every value is {shift:+.2g} steps off, so the zero point is wrong"
    yield cosine(steps, torch.ones_like(steps)) ** 2, cause
    outwards = cosine(steps, original.sign())
    direction = "away from" if outwards > 0 else "towards"
    rounding = f"it rounds {direction} zero, not to the nearest code"
    error = misfit.values - original
    factor = 1 + float((error * original).sum() / original.square().sum())
    scaling = f"the values are {factor:.3g} times the original's, so the scale is wrong"
    if misfit.grid.codes.spacing:
        # Steps that grow with the values give both mistakes one pattern. Only a rounding mode
        # keeps each value on one side of its original, and within a step of it.
        moves = error.mul_(original.sign()).div_(misfit.step if outwards > 0 else -misfit.step)
        others = float(((moves < 0) | (moves > 1)).float().mean())
        rounding = scaling = rounding if others < _EXCEPTIONS else scaling
    yield outwards**2, rounding
    yield cosine(steps, original / misfit.step) ** 2, scaling


def _in_runs(order: tuple[int, ...]) -> Callable[[Tensor], Tensor | None]:
    def reordered(matrix: Tensor) -> Tensor | None:
        if matrix.shape[1] % len(order):
            return None
        return matrix.reshape(len(matrix), -1, len(order))[..., list(order)].flatten(1)

    return reordered


_ORDERS = {
    "each two codes of a byte are swapped": _in_runs((1, 0)),
    "each four codes are reversed": _in_runs((3, 2, 1, 0)),
    "each eight codes are reversed": _in_runs((7, 6, 5, 4, 3, 2, 1, 0)),
    "each eight codes are interleaved": _in_runs((0, 2, 4, 6, 1, 3, 5, 7)),
    "each eight codes are not interleaved": _in_runs((0, 4, 1, 5, 2, 6, 3, 7)),
}


def _order(misfit: Misfit) -> str | None:
    values, original = misfit.values, misfit.original
    if cosine(values, original) > RELATED:
        return None
    for axis, turn in (("row", lambda matrix: matrix), ("column", torch.t)):
        for words, reorder in _ORDERS.items():
            moved = reorder(turn(values))
            if moved is not None and cosine(moved, turn(original)) > RELATED:
                return f"{words} along a {axis}, so the packing order is wrong"
    if cosine(values.reshape(original.shape[::-1]).T, original) > RELATED:
        return "it is transposed"
    sorted_values, sorted_original = (t.flatten().sort().values for t in (values, original))
    if (sorted_values - sorted_original).norm() < (1 - RELATED) * sorted_original.norm():
        return "its values are in other places: a wrong packing order, or another layer's weight"
    return None


def _wrapped(misfit: Misfit) -> str | None:
    if (codes := misfit.grid.codes).spacing:
        return None
    far = (misfit.steps.abs() > 0.45 * (codes.high - codes.low)) & (misfit.values != 0)
    # The rest is on its nearest codes, but for near-ties.
    if far.any() and far.float().mean() < 0.25 and misfit.steps[~far].abs().mean() < 0.05:
        number = count(int(far.sum()), "value")
        return f"{number} lie at the wrong end of their range, so a code overflows and wraps around"
    return None


def _axis(misfit: Misfit) -> str | None:
    """Each input channel has a factor of its own, although the grid has none for it."""
    original, error = misfit.original, misfit.values - misfit.original
    rows, columns = misfit.grid.block_of(original)
    if rows > 1 or columns == 1 or len(original) < 16:
        return None
    # Rows may have lost their own scales, so those are fitted first.
    by_row = (misfit.values * original).sum(1, True) / original.square().sum(1, True)
    scaled = (by_row * original).nan_to_num()
    left = misfit.values - scaled
    explained = ((left * scaled).sum(0).square() / scaled.square().sum(0)).nan_to_num()
    most_columns = explained.median() > _BLOCK_NOT_CHANCE * left.square().mean() / 10
    if (
        most_columns
        and explained.sum() > _CLEAR * left.square().sum() > _FAINT * error.square().sum()
    ):
        return "each input channel has a factor of its own, so scales run along the wrong axis"
    return None


def _blocks(misfit: Misfit) -> str | None:
    grid, steps = misfit.grid, misfit.grid.blocks(misfit.steps)
    size, energy = steps.shape[1] * steps.shape[3], steps.square().sum((1, 3))
    patterns = {"scale": misfit.original / misfit.step, "zero point": torch.ones_like(misfit.steps)}
    wrong = {}
    for name, pattern in patterns.items():
        blocks = grid.blocks(pattern)
        explained = (steps * blocks).sum((1, 3)).square() / blocks.square().sum((1, 3))
        # A grid point is up to half a step from the value, which leaves a floor under the rest.
        rest = (energy - explained) / max(size - 1, 1) + 1 / 48
        wrong[name] = (explained > _BLOCK_NOT_CHANCE * rest) & (explained > size / 4)
    name = max(wrong, key=lambda name: int(wrong[name].sum()))
    if not (found := wrong[name]).any():
        return None
    number = f"{int(found.sum()):,} of {count(found.numel(), 'group')}"
    return f"the {name} is wrong in {number}{where(found, grid.block_of(misfit.steps))}"


def where(marked: Tensor, block: tuple[int, int] = (1, 1)) -> str:
    """The rows and columns that the marked blocks lie in, unless that is all of them."""
    spans = []
    for word, indices, size, total in zip(
        ("rows", "columns"), marked.nonzero().T, block, marked.shape, strict=True
    ):
        low, high = int(indices.min()), int(indices.max()) + 1
        if high - low <= total * 0.75:
            spans.append(f"{word} {low * size}:{high * size}")
    return f", all within {' and '.join(spans)}" if spans else ""


def cosine(first: Tensor, second: Tensor) -> float:
    return float(((first * second).sum() / (first.norm() * second.norm())).nan_to_num())
