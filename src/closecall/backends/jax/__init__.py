"""A JAX function. Nothing imports jax here unless the user's program already has."""

import sys
from typing import Any

from torch import nn

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.types.trace import Side

__all__ = ["jax_side", "with_tensors"]


def jax_side(role: str, side: Any, job: Job) -> Side | None:
    """None if the side is not JAX's."""
    if sys.modules.get("jax") is None or isinstance(side, nn.Module) or not callable(side):
        return None
    from closecall.backends.jax.recognition import is_jax
    from closecall.backends.jax.side import JaxSide

    return JaxSide(role, side, job) if is_jax(role, side, job) else None
