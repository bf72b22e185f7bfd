"""Whether a callable is JAX's: it is if, given JAX arrays, it returns some."""

import dataclasses
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
from torch import Tensor, nn

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.jax.trees import arrays_in, take_out, to_jax
from closecall.backends.job import Job
from closecall.backends.torch.discovery import Holdings, find_roots, names_in
from closecall.backends.torch.side import TorchSide
from closecall.backends.torch.snapshot import Snapshot
from closecall.host.global_state import seeded_and_restored
from closecall.shadow import pytrees
from closecall.types.errors import Error
from closecall.types.trace import RunRequest

_PACKAGES = frozenset(("jax", "jaxlib", "flax", "equinox", "haiku", "optax"))
# JAX code names JAX within a few calls. The bound keeps a torch model's closure from being crawled.
_MAX_OBJECTS = 2_000


def is_jax(role: str, side: Callable[..., Any], job: Job) -> bool:
    """A trial call is made only with reason, because a torch side may count its calls."""
    if _is_from_jax(side):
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
            returned = side(*args, **kwargs)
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


def _is_from_jax(value: Any) -> bool:
    names = [kind.__module__ for kind in type(value).__mro__]
    if isinstance(value, types.ModuleType):
        names = [value.__name__]
    elif isinstance(value, types.FunctionType):
        names = [value.__globals__.get("__name__", "")]
    return any(str(name).partition(".")[0] in _PACKAGES for name in names)


def _mentions_jax(side: Any) -> bool:
    seen: dict[int, Any] = {}
    queue = deque([side])
    while queue and len(seen) < _MAX_OBJECTS:
        value = queue.popleft()
        if id(value) in seen or isinstance(value, str | int | float | Tensor | nn.Module):
            continue
        if _is_from_jax(value):
            return True
        seen[id(value)] = value
        queue.extend(_reach(value))
    return False


def _reach(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value)
    elif not isinstance(value, type | types.ModuleType):
        yield from (child for _, child in pytrees.children(value))
        for kind in type(value).__mro__:
            yield from (m for m in vars(kind).values() if isinstance(m, types.FunctionType))


def _named_by(function: types.FunctionType) -> Iterator[Any]:
    if str(function.__module__).partition(".")[0] in ("torch", "numpy", "closecall"):
        return
    names = set(names_in(function.__code__))
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += [sys.modules[name] for name in names & sys.modules.keys() if "jax" in name]
    found += [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:
            continue
    for value in found:
        yield value
        if isinstance(value, types.ModuleType | type):
            yield from (vars(value)[name] for name in names & vars(value).keys())
