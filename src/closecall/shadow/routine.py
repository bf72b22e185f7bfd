"""The short way for most ops, which read floats, decide nothing and return one new tensor."""

from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call
from closecall.shadow.decisions import MAGIC_NUMBERS
from closecall.shadow.memory import ShadowMemory
from closecall.shadow.rules.table import RULES
from closecall.types.bits import CACHED_ELEMENTS

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def routine_shadow(call: Call, returned: Any, memory: ShadowMemory) -> Tensor | None:
    """The exact result. None where the op needs the observer's full care."""
    if not call.plan.routine or call.kwargs or memory.perturber or call.plan.family in RULES:
        return None
    if type(returned) is not Tensor or returned.dtype not in _FLOATS:
        return None
    if returned.layout is not torch.strided or returned.is_nested or memory.knows(returned):
        return None
    wide, floats = list(call.args), 0
    for index, value in enumerate(wide):
        if isinstance(value, Tensor) and value.dtype in _FLOATS:
            if value.numel() > CACHED_ELEMENTS:
                return None
            wide[index], floats = memory.exact(value), floats + 1
        elif isinstance(value, (int, float)) and value in MAGIC_NUMBERS:
            return None
    if not 0 < floats == len(call.tensors()):
        return None
    try:
        exact: Tensor = call.op(*wide)
    except RuntimeError:
        return None
    return exact if exact.shape == returned.shape else None
