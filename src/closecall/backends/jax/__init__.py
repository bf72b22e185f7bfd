"""A JAX function. Nothing imports jax here unless the user's program already has."""

import contextlib
import sys
from typing import Any

from torch import nn

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.types.trace import Side


def try_open(role: str, side: Any, job: Job, stack: contextlib.ExitStack) -> Side | None:
    """None if the side is not JAX's."""
    if sys.modules.get("jax") is None or isinstance(side, nn.Module) or not callable(side):
        return None
    from closecall.backends.jax.recognition import is_jax
    from closecall.backends.jax.runtime import JaxRuntime
    from closecall.backends.runtime_side import RuntimeSide

    if not is_jax(role, side, job):
        return None
    job = with_tensors(job, numpy_too=True)
    return RuntimeSide(role, JaxRuntime(role, side, job), job)
