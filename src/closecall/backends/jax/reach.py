"""The objects that a callable can reach: through its closure, its globals and their attributes."""

import contextlib
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from torch import Tensor, nn

from closecall.backends.torch.discovery import names_in
from closecall.shadow import pytrees

_PACKAGES = frozenset(("jax", "jaxlib", "flax", "equinox", "haiku", "optax"))
# JAX code names JAX and its model within a few calls. The bound keeps a closure over a data set
# from being crawled.
_MAX_OBJECTS = 2_000
_LEAVES = (str, int, float, Tensor, nn.Module, np.ndarray)


def is_from_jax(value: Any) -> bool:
    names = [kind.__module__ for kind in type(value).__mro__]
    if isinstance(value, types.ModuleType):
        names = [value.__name__]
    elif isinstance(value, types.FunctionType):
        names = [value.__globals__.get("__name__", "")]
    return any(str(name).partition(".")[0] in _PACKAGES for name in names)


def within_reach(side: Any) -> Iterator[tuple[str, Any]]:
    """The nearest first, each under the name that the code knows it by."""
    seen: dict[int, Any] = {}
    queue = deque([("", side)])
    while queue and len(seen) < _MAX_OBJECTS:
        name, value = queue.popleft()
        if id(value) not in seen and not isinstance(value, _LEAVES):
            seen[id(value)] = value
            yield name, value
            queue.extend(_neighbours(name, value))


def _neighbours(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from ((name, part) for part in (value.func, *value.args))
        yield from value.keywords.items()
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value)
    elif not isinstance(value, type | types.ModuleType | jax.Array):
        yield from ((name + suffix, child) for suffix, child in pytrees.children(value))
        for kind in type(value).__mro__:
            methods = (m for m in vars(kind).values() if isinstance(m, types.FunctionType))
            yield from ((name, method) for method in methods if not is_from_jax(method))


def _named_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    if str(function.__module__).partition(".")[0] in ("torch", "numpy", "closecall"):
        return
    code = function.__code__
    # A transformation such as `vmap` holds the user's function in its closure.
    names = [] if is_from_jax(function) else list(dict.fromkeys(names_in(code)))
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    found += [(name, sys.modules[name]) for name in names if "jax" in name and name in sys.modules]
    found += [("", function.__defaults__), ("", function.__kwdefaults__)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found.append((name, cell.cell_contents))
    for name, value in found:
        yield name, value
        if isinstance(value, types.ModuleType | type):
            yield from ((inner, vars(value)[inner]) for inner in names if inner in vars(value))
