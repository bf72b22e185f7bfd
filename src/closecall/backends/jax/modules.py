"""The weights of the Equinox and Flax modules that a function uses."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from closecall.backends.jax.reach import within_reach
from closecall.backends.jax.trees import is_array, is_inexact

# What Linen's batch norm calls its statistics, which may be kept in a dict of their own.
_STATISTICS = ("mean", "var")

Weights = dict[str, jax.Array]


def _is(value: Any, library: str, kind: str = "Module") -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def find_models(side: Any) -> list[tuple[str, Weights]]:
    """Each model within reach, by its variable's name, with the arrays that its library trains."""
    reached = list(within_reach(side))
    # An unbound Linen module is given its weights as a plain dict.
    linen = any(_is(value, "flax.linen") for _, value in reached)
    models, known = [], set[int]()
    for name, value in reached:
        held = _weights(value, in_dicts=linen)
        trained = {path: array for path, array in held.items() if id(array) not in known}
        if held:
            # What is not trained must not be found again through a part of this model.
            known.update(map(id, jax.tree.leaves(_variables(value))))
        if trained:
            models.append((name.removeprefix("."), trained))
    return models


def _variables(value: Any) -> Any:
    return value.variables if _is(value, "flax.linen") and value.scope is not None else value


def _weights(value: Any, *, in_dicts: bool) -> Weights:
    if _is(value, "flax.nnx"):
        nnx = sys.modules["flax.nnx"]
        return _floats(nnx.to_pure_dict(nnx.state(value, nnx.Param)))
    if _is(value, "equinox"):
        return _floats(value)
    value = _variables(value)
    if not (in_dicts and isinstance(value, Mapping) and all(isinstance(k, str) for k in value)):
        return {}
    if "params" in value:
        return _floats(value["params"])
    return {path: a for path, a in _floats(value).items() if path.split(".")[-1] not in _STATISTICS}


def _floats(tree: Any) -> Weights:
    try:
        leaves = jax.tree.leaves_with_path(tree)
    except (TypeError, ValueError):
        # A dict whose keys cannot be sorted holds no weights.
        return {}
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in leaves
        if is_array(leaf) and is_inexact(leaf.dtype)
    }


def without_side_effects(side: Callable[..., Any]) -> Callable[..., Any]:
    """An NNX module counts its random draws and updates its statistics in place."""
    if "flax.nnx" not in sys.modules:
        return side
    nnx = sys.modules["flax.nnx"]
    if _is(side, "flax.nnx"):
        return lambda *args, **kwargs: nnx.clone(side)(*args, **kwargs)
    if isinstance(side, types.MethodType) and _is(owner := side.__self__, "flax.nnx"):
        return lambda *args, **kwargs: side.__func__(nnx.clone(owner), *args, **kwargs)
    modules = [value for _, value in within_reach(side) if _is(value, "flax.nnx")]
    variables = [v for _, v in nnx.iter_graph(modules) if isinstance(v, nnx.Variable)]

    def restoring(*args: Any, **kwargs: Any) -> Any:
        with _restored(variables):
            return side(*args, **kwargs)

    return restoring if variables else side


@contextlib.contextmanager
def _restored(variables: list[Any]) -> Iterator[None]:
    before = [variable.get_raw_value() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            if variable.get_raw_value() is not value:
                variable.set_raw_value(value)
