"""Whether the scales that smoothing moved into weights and norms cancel, judged without a run."""

from collections.abc import Mapping

import torch
from torch import Tensor

from closecall.quantisation.smoothing import UNIFORM, Scales

# Two sets of factors cancel if their product varies by less than this share of their own spread.
_LEFT_OVER = 0.25


def cancelled(
    scales: Mapping[str, Scales], vectors: Mapping[str, tuple[Tensor, Tensor]]
) -> set[str]:
    """The names whose factors are undone. `vectors` are changed norms and biases, before and after.

    A weight's columns must undo the factors of a norm, or of another weight's rows.
    """
    # All factors are logarithms. Some norms multiply by one plus their weight.
    makers = [
        (name, ((new.float() + shift) / (old.float() + shift)).log().cpu())
        for name, (old, new) in vectors.items()
        for shift in (0, 1)
    ]
    waiting = {name: [part.flatten().log().cpu() for part in own] for name, own in scales.items()}
    settled, undone = set[str](), set[str]()
    while True:
        before = len(waiting)
        for name, (rows, columns) in list(waiting.items()):
            # Only the product of a weight's row and column factors could be estimated.
            level = columns.nanmedian()
            if columns.ne(columns[0]).any():
                matches = ((m, factors) for m, factors in makers if opposed(columns, factors))
                if (match := next(matches, None)) is None:
                    continue
                undone.add(match[0])
                level = (columns + match[1]).nanmedian()
            del waiting[name]
            if rows.ne(rows[0]).any():
                makers.append((name, rows + level))
            elif abs(rows[0] + level) < UNIFORM:
                settled.add(name)
        if len(waiting) == before:
            break
    # A layer's bias takes the factors of its rows, and a norm's those of its weight.
    used = [factors for name, factors in makers if name in undone]
    biases = {
        name
        for name, own in makers
        if name in vectors and any(opposed(own, -factors, level=True) for factors in used)
    }
    return settled | undone | biases if settled else set()


def opposed(first: Tensor, second: Tensor, *, level: bool = False) -> bool:
    """Whether the sum of these logarithms is the same everywhere; with `level`, zero."""
    if first.shape != second.shape:
        return False
    total, spread = first + second, _spread(first - first.nanmedian())
    return _spread(total if level else total - total.nanmedian()) < _LEFT_OVER * spread < torch.inf


def _spread(values: Tensor) -> float:
    """Robust against the channels that were zero."""
    finite = values[values.isfinite()]
    return float(finite.square().mean().sqrt()) if 2 * len(finite) > len(values) else torch.inf
