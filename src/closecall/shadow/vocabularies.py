"""Ops on a vocabulary's table, whose float64 copy would be the largest thing in memory."""

import functools
from collections.abc import Callable

from torch import Tensor

from closecall.shadow.call import Call, widen
from closecall.shadow.memory import ShadowMemory

# 16 MB in float64: long enough for a product to run at full speed, and small enough for the
# allocator to reuse one block instead of mapping fresh pages for each piece.
_PIECE = 2**21
_LARGE = 4 * _PIECE
_TABLES = {"embedding": "weight", "mm": "mat2", "addmm": "mat2"}


def piece_by_piece(
    call: Call, memory: ShadowMemory, widened: Callable[[Call], Call]
) -> Tensor | None:
    """The exact result, with the table widened a piece at a time. None for any other call."""
    if call.plan.family not in _TABLES or call.plan.written:
        return None
    table = call[_TABLES[call.plan.family]]
    if table.numel() <= _LARGE or not table.is_floating_point() or not memory.knows(table):
        return None
    if (shadow := memory.shadow_of(table)).exact is not None or shadow.dtype != table.dtype:
        return None
    if call.plan.family == "embedding":
        finer = shadow.peek(table)
        rows = (table if finer is None else finer)[call["indices"].flatten()]
        return widen(rows).reshape(*call["indices"].shape, table.shape[1])
    height, width = table.shape
    if height > width:
        return _summed_over_rows(call, widened) if call.plan.family == "mm" else None
    exact, step = None, max(_PIECE // height, 1)
    for start in range(0, width, step):
        columns = {"mat2": table[:, start : start + step]}
        if call.plan.family == "addmm":
            bias = call["self"].expand(len(call["mat1"]), width)
            columns["self"] = bias[:, start : start + step]
        piece = widened(call.replace(**columns)).run()
        exact = piece.new_empty(len(piece), width) if exact is None else exact
        exact[:, start : start + step] = piece
    return exact


def _summed_over_rows(call: Call, widened: Callable[[Call], Call]) -> Tensor:
    """The backward pass multiplies by the table the other way round."""
    step = max(_PIECE // call["mat2"].shape[1], 1)
    pieces = zip(call["self"].split(step, 1), call["mat2"].split(step), strict=True)
    products = (widened(call.replace(self=left, mat2=rows)).run() for left, rows in pieces)
    exact: Tensor = functools.reduce(Tensor.add_, products)
    return exact
