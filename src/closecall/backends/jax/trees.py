"""Pytrees, with their arrays taken out and put back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor

from closecall.types.arrays import to_numpy


def holds_numbers(dtype: Any) -> bool:
    """Random keys do not, nor the empty gradients of integers."""
    return bool(jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def dtype_of(atom: Any) -> Any:
    """Of a variable or a literal in a jaxpr."""
    return atom.aval.dtype


def stand_in(shape: Sequence[int], dtype: Any) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and holds_numbers(leaf.dtype)


def arrays_in(tree: Any, *, numpy_too: bool = False) -> list[Any]:
    kinds = (jax.Array, np.ndarray) if numpy_too else (jax.Array,)
    # Leaves are listed without sorting a dict's keys, which need not be comparable.
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, dict))
    return [
        array
        for leaf in leaves
        for array in (
            arrays_in(list(leaf.values()), numpy_too=numpy_too)
            if isinstance(leaf, dict)
            else [leaf]
        )
        if isinstance(array, kinds) and holds_numbers(array.dtype)
    ]


def to_jax(tensor: Tensor) -> jax.Array:
    """A copy: the function may be one that donates its arguments."""
    return jnp.array(to_numpy(tensor))


@dataclass(frozen=True)
class Frame:
    """What is left of a pytree without some of its leaves."""

    structure: Any
    leaves: list[Any]
    holes: list[int]

    def filled(self, values: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for index, value in zip(self.holes, values, strict=True):
            leaves[index] = value
        return jax.tree.unflatten(self.structure, leaves)


def take_out(tree: Any, wanted: Any) -> tuple[Frame, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    holes = [index for index, leaf in enumerate(leaves) if wanted(leaf)]
    rest = [None if wanted(leaf) else leaf for leaf in leaves]
    return Frame(structure, rest, holes), [leaves[index] for index in holes]
