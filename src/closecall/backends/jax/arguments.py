"""JAX arrays among the arguments, for a side that is not JAX's."""

import dataclasses
import sys

from closecall.backends.job import Job
from closecall.shadow import pytrees
from closecall.types.arrays import to_tensor


def with_tensors(job: Job, *, numpy_too: bool = False) -> Job:
    """JAX arrays as tensors. JAX differentiates by any float, so those require gradients."""
    if sys.modules.get("jax") is None:
        return job
    from closecall.backends.jax.trees import arrays_in

    tensors = {}
    for array in arrays_in((job.args, dict(job.kwargs)), numpy_too=numpy_too):
        tensor = tensors[id(array)] = to_tensor(array)
        tensor.requires_grad_(job.needs_grad and tensor.is_floating_point())
    if not tensors:
        return job
    args, kwargs = pytrees.rebuilt((job.args, dict(job.kwargs)), tensors)
    return dataclasses.replace(job, args=args, kwargs=kwargs)
