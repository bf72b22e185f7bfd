"""Arguments and results are nests: containers, dataclasses and objects with tensors inside."""

import copy
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from closecall.shadow import private
from closecall.shadow.storage import laid_over, whole
from closecall.types.errors import Error

# Real results nest a few levels; anything deeper is a walk through unrelated objects.
_MAX_DEPTH = 32
# Reading an iterator would use it up, and a set has no order to pair by.
_UNREADABLE = (Iterator, set, frozenset)
UNREAD = "<unread>"
_NOT_DATA = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every tensor, array, number and string in a nest, under the expression that reaches it."""
    return _leaves(value, name, (), inside_object=False)


def _leaves(
    value: Any, name: str, trail: tuple[int, ...], *, inside_object: bool
) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, (bool, int, float, complex, str, bytes, np.generic, *_UNREADABLE)):
        # An object's own numbers and strings are its settings, not results.
        if not inside_object:
            yield name, value
    elif id(value) not in trail and not isinstance(value, _NOT_DATA):
        if len(trail) > _MAX_DEPTH:
            raise Error(f"{name[:80]}... nests more than {_MAX_DEPTH} deep. Flatten it.")
        data = isinstance(value, Mapping | list | tuple) or dataclasses.is_dataclass(value)
        for suffix, child in children(value):
            yield from _leaves(
                child, name + suffix, (*trail, id(value)), inside_object=inside_object or not data
            )


def children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(_suffix(key), item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{field}", getattr(value, field)) for field in value._fields]
    if isinstance(value, list | tuple):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    slots = [slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ())]
    fields = {slot: getattr(value, slot, None) for slot in slots if not slot.startswith("__")}
    return [
        (f".{key}", item) for key, item in (fields | dict(getattr(value, "__dict__", {}))).items()
    ]


def _suffix(key: object) -> str:
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


def argument_leaves(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    found = [*leaves(args, "args"), *leaves(kwargs, "kwargs")]
    return {
        name: leaf for name, leaf in found if as_tensor(leaf) is not None and hasattr(leaf, "shape")
    }


def split_results(
    value: Any, like: tuple[str, ...] | None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Numbers and text. A tuple lines up with the dict named in `like` by position."""
    tensors, labels = {}, {}
    for name, leaf in leaves(value, "output"):
        if (tensor := as_tensor(leaf)) is None:
            labels[name] = UNREAD if isinstance(leaf, _UNREADABLE) else repr(leaf)
        else:
            tensors[name] = tensor
    if like is not None and len(like) == len(tensors) and not _same_words(like, tensors):
        tensors = dict(zip(like, tensors.values(), strict=True))
    return tensors, labels


def holds_arrays(value: Any) -> bool:
    return any(isinstance(leaf, np.ndarray | np.floating) for _, leaf in leaves(value, ""))


def _same_words(first: Iterable[str], second: Iterable[str]) -> bool:
    """Where the sides share a field name, position would pair other fields by chance."""
    return set(first) == set(second) or any("." in name for name in set(first) & set(second))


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
    """A copy of a nest with its tensors replaced. What cannot be copied is shared."""
    if id(value) in replacements:
        return replacements[id(value)]
    if type(value) in (list, tuple):
        return type(value)(rebuilt(item, replacements) for item in value)
    if type(value) is dict:
        return {key: rebuilt(item, replacements) for key, item in value.items()}
    # A bare object() is a sentinel, and means something only by its identity.
    if isinstance(value, _NOT_DATA) or type(value) is object:
        return value
    try:
        return copy.deepcopy(value, replacements)
    except Exception:
        replacements.pop(id(value), None)
        return value
