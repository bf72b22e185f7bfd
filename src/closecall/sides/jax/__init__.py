"""A JAX function. Nothing imports jax here unless the user's program already has."""

import sys
from typing import Any

from torch import nn

from closecall.model.trace import Side
from closecall.sides.jax.arguments import with_tensors
from closecall.sides.job import Job

__all__ = ["jax_side", "with_tensors"]


def jax_side(role: str, side: Any, job: Job) -> Side | None:
    """None if the side is not JAX's."""
    if sys.modules.get("jax") is None or isinstance(side, nn.Module) or not callable(side):
        return None
    from closecall.sides.jax.recognition import is_jax
    from closecall.sides.jax.side import JaxSide

    return JaxSide(role, side, job) if is_jax(role, side, job) else None
