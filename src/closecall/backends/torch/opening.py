"""The last backend to be asked: any callable is taken for torch code."""

import contextlib

import torch

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.backends.torch.tapped import TappedSide
from closecall.host.turns import own_turn
from closecall.types.errors import Error
from closecall.types.trace import Side


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if isinstance(given, torch.export.ExportedProgram):
        given = given.module()
    if isinstance(given, type) and issubclass(given, torch.nn.Module):
        raise Error(f"The {role} is the class {given.__name__}. Pass an instance of it.")
    if not callable(given):
        return None
    # For as long as the side is open, because two threads may compare against the same model.
    stack.enter_context(own_turn())
    if callable(getattr(given, "intermediates", None)):
        return TappedSide(role, given, with_tensors(job))
    return TorchSide(role, given, with_tensors(job))
