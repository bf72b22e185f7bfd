"""Where in a tensor some elements lie."""

from collections.abc import Callable

import numpy as np

from closecall.judge.weights.blocks import LONGEST_AXIS, Array
from closecall.judge.weights.explanation import axis_name
from closecall.judge.weights.pair import Pair
from closecall.types.wording import NAMES_SHOWN, some


def index_text(flat: int, shape: tuple[int, ...]) -> str:
    return str([int(index) for index in np.unravel_index(flat, shape)])


def where(pair: Pair, marked: Callable[[Array, Array], Array]) -> str:
    """A phrase such as 'in rows 4 to 7', or '' if the marked elements are spread all over."""
    shape = tuple(pair.reference.shape)
    touched = {
        axis: np.zeros(length, bool) for axis, length in enumerate(shape) if length <= LONGEST_AXIS
    }
    first: list[int] = []
    number = last = position = 0
    for old, new in pair.blocks():
        flat = np.flatnonzero(marked(old, new)) + position
        position += len(old)
        if len(flat) and shape:
            number, last = number + len(flat), int(flat[-1])
            first += flat[: NAMES_SHOWN - len(first)].tolist()
            for axis, indices in enumerate(np.unravel_index(flat, shape)):
                if axis in touched:
                    touched[axis][indices] = True
    if number in (0, pair.numel):
        return ""
    if number <= NAMES_SHOWN:
        return "at " + ", ".join(index_text(flat, shape) for flat in first)
    confined = [
        f"{axis_name(axis, len(shape))} {listed}"
        for axis, hit in touched.items()
        if (listed := _listed(np.flatnonzero(hit), shape[axis], number))
    ]
    whole_rows = number % (pair.numel // shape[0]) == 0
    if last - first[0] + 1 == number and not (confined and whole_rows):
        end = "the end" if last == pair.numel - 1 else index_text(last, shape)
        return f"from {index_text(first[0], shape)} to {end}"
    return "in " + " and ".join(confined) if confined else ""


def _listed(indices: Array, length: int, number: int) -> str | None:
    """The indices in words, unless `number` scattered elements could look the same."""
    if len(indices) == length:
        return None
    steps = np.unique(np.diff(indices))
    if len(indices) > 2 and len(steps) == 1:
        stride = f" in steps of {steps[0]}" if steps[0] > 1 else ""
        return f"{indices[0]} to {indices[-1]}{stride}"
    # Scattered elements mostly fall into slices of their own.
    return some(map(str, indices)) if 2 * len(indices) <= min(number, length) else None
