"""Choosing the adapter for a side that runs in this process."""

import torch

from closecall.backends.jax import jax_side, with_tensors
from closecall.backends.job import Job
from closecall.backends.onnx import as_onnx_file, onnx_side
from closecall.backends.torch.side import TorchSide
from closecall.types.errors import Error
from closecall.types.trace import Side


def build_side(role: str, side: object, job: Job) -> Side:
    if ported := jax_side(role, side, job):
        return ported
    job = with_tensors(job)
    if file := as_onnx_file(side):
        return onnx_side(role, file, job)
    if isinstance(side, torch.export.ExportedProgram):
        side = side.module()
    if isinstance(side, type) and issubclass(side, torch.nn.Module):
        raise Error(f"The {role} is the class {side.__name__}. Pass an instance of it.")
    if not callable(side):
        raise Error(
            f"The {role} is a {type(side).__name__}, which cannot be called. Pass the module or "
            "function that computes the result, and its inputs as args."
        )
    return TorchSide(role, side, job)
