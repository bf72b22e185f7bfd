"""Evaluating one op in float64, with rules for the ops that have no float64 kernel."""

from typing import Any

import torch
from torch import Tensor

from closecall.shadow.call import Call, tensors_in
from closecall.shadow.registry import user_rule
from closecall.shadow.rules import (
    attention,
    convolutions,
    defaults,
    dense,
    norms,
    optimizers,
    recurrent,
    scaled,
    user,
)
from closecall.shadow.rules.table import RULES, InLayoutOf
from closecall.types.precision import is_float

# Importing a family is what puts its rules in the table.
__all__ = [
    "aligned",
    "attention",
    "convolutions",
    "defaults",
    "dense",
    "evaluate",
    "norms",
    "optimizers",
    "recurrent",
    "scaled",
]


def evaluate(wide: Call, real: Call) -> Any:
    if rule := user_rule(wide.op):
        return user.evaluate(rule, wide)
    if builtin := RULES.get(wide.plan.family):
        return builtin(wide, real)
    if any(map(is_float, wide.tensors())):
        return wide.run()
    # With no float operand to follow, as in `arange(n) / 2`, the result takes the default dtype.
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return wide.run()
    finally:
        torch.set_default_dtype(default)


def aligned(call: Call, returned: Any, wide: Call, result: Any) -> list[Tensor | None]:
    """The float64 results in the order of `Call.outputs`; None where the real one stands."""
    if user_rule(call.op):
        user.check(call, returned, result)
    if not call.plan.written:
        return _beside(returned, result)
    listed = tensors_in(returned)
    return _beside(returned, result) + [
        exact
        for real, exact in zip(call.written(), wide.written(), strict=True)
        if not any(real is tensor for tensor in listed)
    ]


def _beside(real: Any, exact: Any) -> list[Tensor | None]:
    if isinstance(real, list | tuple):
        # A rule may stop short of the working memory that a kernel returns last.
        padded = [*exact, *[None] * (len(real) - len(exact))]
        return [t for pair in zip(real, padded, strict=True) for t in _beside(*pair)]
    if not isinstance(real, Tensor):
        return []
    return [exact.fit(real) if isinstance(exact, InLayoutOf) else exact]
