"""Whether a callable is JAX's: it is if, given JAX arrays, it returns some."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from torch import Tensor

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.jax.modules import without_side_effects
from closecall.backends.jax.reach import is_from_jax, within_reach
from closecall.backends.jax.trees import arrays_in, take_out, to_jax
from closecall.backends.job import Job
from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.backends.torch.side import TorchSide
from closecall.backends.torch.snapshot import Snapshot
from closecall.host.global_state import seeded_and_restored
from closecall.types.errors import Error
from closecall.types.trace import RunRequest


def is_jax(role: str, side: Callable[..., Any], job: Job) -> bool:
    """A trial call is made only with reason, because a torch side may count its calls."""
    if is_from_jax(side):
        return True
    mentioned = _mentions_jax(side)
    if not (mentioned or arrays_in((job.args, dict(job.kwargs)))):
        return False
    try:
        return _returns_jax_arrays(side, job)
    except Exception:
        # It is torch code, or JAX code with an error, which the JAX side will report in its terms.
        return mentioned and not _runs_on_tensors(role, side, job)


def _returns_jax_arrays(side: Callable[..., Any], job: Job) -> bool:
    holdings = Holdings(find_roots(side))
    snapshot = Snapshot((m for _, m in holdings.modules()), holdings.state().tensors.values())
    job = with_tensors(job, numpy_too=True)
    frame, tensors = take_out((job.args, dict(job.kwargs)), lambda leaf: isinstance(leaf, Tensor))
    args, kwargs = frame.filled(list(map(to_jax, tensors)))
    try:
        with seeded_and_restored(job.seed):
            returned = without_side_effects(side)(*args, **kwargs)
    finally:
        snapshot.restore()
    return bool(arrays_in(returned)) and not any(
        isinstance(leaf, Tensor) for leaf in jax.tree.leaves(returned)
    )


def _runs_on_tensors(role: str, side: Callable[..., Any], job: Job) -> bool:
    returned: list[Any] = []

    def keep(result: Any) -> int:
        returned.append(result)
        return 0

    trial = dataclasses.replace(with_tensors(job), select=keep, loss=None)
    try:
        TorchSide(role, side, trial).run(RunRequest(backward=False))
    except Error:
        return False
    return not arrays_in(returned)


def _mentions_jax(side: Any) -> bool:
    return any(is_from_jax(value) for _, value in within_reach(side))
