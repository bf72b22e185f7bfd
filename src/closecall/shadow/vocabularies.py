"""Ops on a vocabulary's table, whose float64 copy would be the largest thing in memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from closecall.shadow.call import Call, widen
from closecall.shadow.memory import ShadowMemory

# 64 MB in float64: long enough for a product to run at full speed.
_PIECE = 2**23
_TABLES = {"embedding": "weight", "mm": "mat2", "addmm": "mat2"}


def piece_by_piece(
    call: Call, memory: ShadowMemory, widened: Callable[[Call], Call]
) -> Tensor | None:
    """The exact result, with the table widened a piece at a time. None for any other call."""
    if call.plan.family not in _TABLES or call.plan.written:
        return None
    table = call[_TABLES[call.plan.family]]
    if table.numel() <= _PIECE or not table.is_floating_point() or not memory.knows(table):
        return None
    if (shadow := memory.shadow_of(table)).exact is not None or shadow.dtype != table.dtype:
        return None
    if call.plan.family == "embedding":
        finer = shadow.peek(table)
        rows = (table if finer is None else finer)[call["indices"].flatten()]
        return widen(rows).reshape(*call["indices"].shape, table.shape[1])
    height, width = table.shape
    if height > width:
        return None
    pieces, step = [], max(_PIECE // height, 1)
    for start in range(0, width, step):
        columns = {"mat2": table[:, start : start + step]}
        if call.plan.family == "addmm":
            bias = call["self"].expand(len(call["mat1"]), width)
            columns["self"] = bias[:, start : start + step]
        pieces.append(widened(call.replace(**columns)).run())
    return torch.cat(pieces, dim=1)
