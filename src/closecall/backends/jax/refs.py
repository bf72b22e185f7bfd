"""JAX's mutable arrays. Each write makes a new value, which the Ref then holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.extend.core.primitives
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from torch import Tensor

from closecall.backends.recorder import Value
from closecall.types.arrays import to_numpy, to_tensor

PRIMITIVES = frozenset(("new_ref", "freeze", "get", "swap", "addupdate"))


@dataclass
class Ref:
    value: Value
    # It outlives the call, so the real run has already made its writes.
    closed_over: bool = False


def is_ref(atom: Any) -> bool:
    return atom is not None and isinstance(atom.aval, jax.ref.AbstractRef)


def apply(eqn: JaxprEqn, operands: list[Any], combined: Callable[..., Value]) -> list[Any]:
    """`combined` makes a value from its parents and a function of their tensors."""
    name, (ref, *rest) = eqn.primitive.name, operands
    if name == "new_ref":
        return [Ref(ref)]
    if name == "freeze":
        return [ref.value]
    before = ref.value
    positions = _positions(eqn, before.real, rest if name == "get" else rest[1:])

    def written(parts: list[Tensor]) -> Tensor:
        return parts[0].put(positions, parts[1], accumulate=name == "addupdate")

    if name != "get":
        if ref.closed_over:
            raise NotImplementedError("a write to a Ref that the function closes over")
        ref.value = combined([before, rest[0]], written, moved=name == "swap")
    return [combined([before], lambda parts: parts[0].take(positions)) for _ in eqn.outvars]


def _positions(eqn: JaxprEqn, like: Tensor, indices: list[Value]) -> Tensor:
    """The flat positions that the indices select, as JAX itself reads them."""
    table = jax.new_ref(jnp.arange(like.numel()).reshape(like.shape))
    arrays = [jnp.asarray(to_numpy(index.real)) for index in indices]
    primitive: Any = jax.extend.core.primitives.get_p
    return to_tensor(primitive.bind(table, *arrays, tree=eqn.params["tree"])).long()
