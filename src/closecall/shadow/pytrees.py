"""Arguments and results are pytrees: containers, dataclasses and objects with tensors inside."""

import copy
import dataclasses
import types
from collections import UserList, deque
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from closecall.shadow import private
from closecall.shadow.storage import laid_over, whole
from closecall.types.errors import Error

# Real results are a few levels deep; anything deeper is a walk through unrelated objects.
_MAX_DEPTH = 32
_SEQUENCES = (list, tuple, deque, UserList, KeysView, ValuesView, ItemsView)
CONTAINERS = (Mapping, *_SEQUENCES)
_NOT_DATA = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def leaves(value: Any, name: str, *, attributes: bool = False) -> Iterator[tuple[str, Any]]:
    """Every tensor, array, number and string, under the expression that reaches it.

    An iterator or a set is a leaf too: reading the one uses it up, and the other has no order.
    Inside other objects than containers, only tensors and arrays count, unless `attributes` is set.
    """
    found = _leaves(value, name, (), inside_object=False)
    return ((path, leaf) for path, leaf, is_attribute in found if attributes or not is_attribute)


def _leaves(
    value: Any, name: str, trail: tuple[int, ...], *, inside_object: bool
) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, Tensor | np.ndarray):
        yield name, value, False
    elif isinstance(
        value, (bool, int, float, complex, str, bytes, np.generic, Iterator, set, frozenset)
    ):
        yield name, value, inside_object
    elif id(value) not in trail and not isinstance(value, _NOT_DATA):
        check_depth(name, len(trail))
        data = isinstance(value, CONTAINERS) or dataclasses.is_dataclass(value)
        for suffix, child in children(value):
            yield from _leaves(
                child, name + suffix, (*trail, id(value)), inside_object=inside_object or not data
            )


def check_depth(name: str, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise Error(f"{name[:80]}... nests more than {_MAX_DEPTH} deep. Flatten it.")


def children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(_suffix(key), item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{field}", getattr(value, field)) for field in value._fields]
    if isinstance(value, _SEQUENCES):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    slots = [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]
    fields = {slot: getattr(value, slot, None) for slot in slots if not slot.startswith("__")}
    return [
        (f".{key}", item) for key, item in (fields | dict(getattr(value, "__dict__", {}))).items()
    ]


def _suffix(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def argument_leaves(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    _check_copyable(args, "args", {})
    _check_copyable(dict(kwargs), "kwargs", {})
    found = [*leaves(args, "args"), *leaves(kwargs, "kwargs")]
    return {
        name: leaf for name, leaf in found if as_tensor(leaf) is not None and hasattr(leaf, "shape")
    }


def _check_copyable(value: Any, name: str, trail: dict[int, str]) -> None:
    """Every run gets its own copy of the arguments. Objects are left to `deepcopy`."""
    if isinstance(value, types.GeneratorType):
        raise Error(f"{name} is a generator, which the first run would use up. Pass a list.")
    if type(value) not in (list, tuple, dict):
        return
    if id(value) in trail:
        raise Error(
            f"{name[:80]} is {trail[id(value)]} again. An argument cannot contain itself, "
            f"nor nest more than {_MAX_DEPTH} deep. Pass it without the cycle."
        )
    check_depth(name, len(trail))
    for suffix, child in children(value):
        _check_copyable(child, name + suffix, {**trail, id(value): name})


def as_tensor(leaf: Any) -> Tensor | None:
    """None for what is not a number."""
    if isinstance(leaf, Tensor):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc":
        return None
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def dense(tensor: Tensor) -> Tensor:
    """The values of a tensor of any layout, as an ordinary tensor."""
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def copy_tensors(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Copies, by id, that keep strides, offsets and aliasing: kernels can depend on all three."""
    storages: dict[UntypedStorage, UntypedStorage] = {}
    copies = {}
    for tensor in tensors:
        if tensor.layout is torch.jagged:
            # Autograd tells a jagged shape by the identity of its offsets, which a clone loses.
            values, offsets = tensor.values().detach().clone(), tensor.offsets()  # type: ignore[attr-defined]
            made = torch.nested.nested_tensor_from_jagged(values, offsets)
        elif not private.has_storage(tensor):
            made = tensor.detach().clone()
        else:
            storage = tensor.untyped_storage()
            if storage not in storages:
                storages[storage] = whole(storage, torch.uint8).clone().untyped_storage()
            made = laid_over(storages[storage], tensor, tensor.dtype)
            made = private.with_lazy_bits_of(tensor, made)
            # Such as the marks of torch._dynamo.mark_dynamic.
            vars(made).update({name: copy.copy(value) for name, value in vars(tensor).items()})
        copies[id(tensor)] = made.requires_grad_(tensor.requires_grad)
    return copies


def rebuilt(value: Any, replacements: dict[int, Any]) -> Any:
    """A copy of a pytree with its tensors replaced. What cannot be copied is shared."""
    if id(value) in replacements:
        return replacements[id(value)]
    if type(value) in (list, tuple):
        return type(value)(rebuilt(item, replacements) for item in value)
    if type(value) is dict:
        return {key: rebuilt(item, replacements) for key, item in value.items()}
    if isinstance(value, ValuesView):
        return dict(enumerate(rebuilt(list(value), replacements))).values()
    if isinstance(value, ItemsView):
        return rebuilt(dict(value), replacements).items()
    # A bare object() is a sentinel, and means something only by its identity.
    if isinstance(value, _NOT_DATA) or type(value) is object:
        return value
    try:
        return copy.deepcopy(value, replacements)
    except Exception:
        replacements.pop(id(value), None)
        return value
