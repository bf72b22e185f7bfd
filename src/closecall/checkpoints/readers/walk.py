"""Finding the tensors and other values in modules, dicts, lists and objects."""

from collections import deque
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.checkpoints.readers.contents import Contents, Keys, Unreadable
from closecall.checkpoints.readers.placeholders import (
    Placeholder,
    TensorWithState,
    as_array,
    attributes,
    is_module,
    live_fields,
)
from closecall.types.arrays import from_numpy
from closecall.types.bits import digest

# Real checkpoints nest about five deep. A container that holds itself ends here too.
MAX_DEPTH = 64
# Containers that repeat each other can spell out exponentially many names in a few bytes.
MAX_ENTRIES = 2_000_000
# A setting is shorter than this. So many bytes, or floats in a list, may be weights.
_FEWEST_WEIGHTS = 64
# The key under which an object's class is stored among the values.
CLASS = "__class__"

# Classes whose pickled fields are all there is to them, so that a placeholder loses nothing.
_RECORDS = (
    *("builtins.", "__torch__.", "argparse.", "types.", "datetime.", "easydict.", "omegaconf."),
    *("lightning.fabric.utilities.data.", "lightning_fabric.utilities.data."),
    *("pytorch_lightning.utilities.parsing.", "torch.torch_version.", "numpy.dtype"),
)
_GENERATORS = ("numpy.random.", "torch._C.Generator", "random.Random", "jax._src.prng.")
_PLAIN_TENSORS = ("Tensor", "Parameter")
# An RNN lists its parameters a second time.
_OF_EVERY_MODULE = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


def contents_of(value: object, *, in_file: bool = False) -> Contents:
    walk = Walk(in_file=in_file)
    walk.visit(value, ())
    walk.contents.is_module = not in_file and isinstance(value, nn.Module)
    return walk.contents


class Walk:
    def __init__(self, *, in_file: bool) -> None:
        self.contents = Contents(keeps_ties=not in_file)
        self._in_file = in_file
        self._in_module = False
        self._entries = 0
        # How many values that may be weights have been seen.
        self._weights = 0
        self._open: set[int] = set()

    def visit(self, value: Any, keys: Keys, depth: int = 0) -> None:
        self._count(depth)
        if isinstance(value, Tensor):
            self._tensor(TensorWithState(value, type(value).__name__, vars(value)), keys, depth)
        elif isinstance(value, TensorWithState):
            self._tensor(value, keys, depth)
        elif isinstance(value, Enum):
            self._children([(CLASS, type(value).__name__), (0, value.value)], keys, depth)
        elif isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            self._array(np.asarray(value), keys, depth)
        elif isinstance(value, str | bytes | bytearray | int | float | complex | PurePath | None):
            self._weights += isinstance(value, bytes | bytearray) and len(value) >= _FEWEST_WEIGHTS
            self.contents.values[keys] = value
        elif isinstance(value, nn.Module):
            self._module(value, keys, depth)
        elif isinstance(value, Mapping):
            self._children(value.items(), keys, depth)
        elif isinstance(value, list | tuple | deque):
            self._weights += len(value) >= _FEWEST_WEIGHTS and isinstance(value[0], float)
            self._children(enumerate(value), keys, depth)
        elif isinstance(value, set | frozenset):
            self._children(enumerate(sorted(value, key=repr)), keys, depth)
        elif hasattr(value, "__array__") and not isinstance(value, type):
            self._array(np.asarray(value), keys, depth)
        elif id(value) not in self._open:
            # Objects often point back at their owners.
            self._open.add(id(value))
            self._object(value, keys, depth)
            self._open.remove(id(value))

    def _count(self, depth: int) -> None:
        self._entries += 1
        if depth > MAX_DEPTH:
            raise Unreadable(
                f"it is nested more than {MAX_DEPTH} levels deep, or holds itself",
                "Save the tensors in a flat dict.",
            )
        if self._entries > MAX_ENTRIES:
            raise Unreadable(
                f"it has more than {MAX_ENTRIES:,} entries", "Save the tensors on their own."
            )

    def _children(self, items: Iterable[tuple[Any, Any]], keys: Keys, depth: int) -> None:
        for key, item in items:
            self.visit(item, (*keys, str(key)), depth + 1)

    def _tensor(self, value: TensorWithState, keys: Keys, depth: int) -> None:
        """Quantised tensors keep their data or their scales in attributes."""
        self.contents.add(keys, value.tensor)
        self._weights += nn.parameter.is_lazy(value.tensor) or value.tensor.dim() > 0
        # A live DTensor is gathered instead, when its values are read.
        if not value.state or hasattr(value.tensor, "full_tensor"):
            return
        # nn.Parameter leaves this mark on a subclass, and a state_dict drops it.
        parts = {name: one for name, one in attributes(value.state).items() if name != "_is_param"}
        if value.class_name in _PLAIN_TENSORS:
            # Trainers hang gradients and flags on parameters, which are no part of their state.
            if not self._in_file:
                return
            parts = {name: part for name, part in parts.items() if isinstance(part, Tensor)}
        known, weights = len(self.contents.tensors), self._weights
        if id(value.tensor) not in self._open:
            self._open.add(id(value.tensor))
            self._children(parts.items(), keys, depth)
            self._open.remove(id(value.tensor))
        if len(self.contents.tensors) > known or self._weights > weights:
            self.contents.unknown[keys] = value.class_name
            self.contents.has_placeholders |= self._in_file

    def _array(self, array: np.ndarray[Any, Any], keys: Keys, depth: int) -> None:
        if array.dtype.names:
            self._children(((name, array[name]) for name in array.dtype.names), keys, depth)
        elif array.dtype.hasobject or array.dtype.kind in "SU":
            self.visit(array.tolist(), keys, depth + 1)
        elif array.dtype.kind in "Mm":
            self.contents.values[keys] = str(array.tolist())
        elif array.dtype.type is not np.void:
            self.visit(from_numpy(array), keys, depth + 1)
        elif array.itemsize == 2:
            # NumPy and HDF5 store the dtypes of ml_dtypes as raw bytes. Only one is two bytes long.
            self.visit(from_numpy(array.view(np.int16)).view(torch.bfloat16), keys, depth + 1)
        else:
            raise Unreadable(
                f"it holds {array.itemsize}-byte elements of no stated dtype, such as a float8",
                "Save them as float32, or with safetensors.",
            )

    def _module(self, module: nn.Module, keys: Keys, depth: int) -> None:
        if self._in_module:
            return
        state = module.state_dict(keep_vars=True)
        self._children(state.items(), keys, depth)
        # A state_dict hook may have renamed a buffer, so identity counts as well as the name.
        listed = {id(value) for value in state.values()}
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if name not in state and id(buffer) not in listed:
                self.contents.add((*keys, name), buffer, listed=False)
        for name, child in module.named_modules(remove_duplicate=False) if self._in_file else ():
            self._attributes(type(child).__name__, vars(child), keys, f"{name}.".lstrip("."), depth)

    def _pickled_module(self, module: Placeholder, keys: Keys, prefix: str, depth: int) -> None:
        self._count(depth)
        if self._in_module:
            return
        state = module.state
        for name, tensor in (*state["_parameters"].items(), *state["_buffers"].items()):
            if tensor is not None:
                self.visit(tensor, (*keys, prefix + name), depth + 1)
                if name in state.get("_non_persistent_buffers_set", ()):
                    self.contents.unlisted.add((*keys, prefix + name))
        self._attributes(module.name.rpartition(".")[2], state, keys, prefix, depth)
        for name, child in state["_modules"].items():
            if is_module(child):
                self._pickled_module(child, keys, f"{prefix}{name}.", depth + 1)
            elif child is not None:
                self.visit(child, (*keys, prefix + name), depth + 1)

    def _attributes(
        self, class_name: str, state: Mapping[str, Any], keys: Keys, prefix: str, depth: int
    ) -> None:
        """A module in a file comes with settings such as an epsilon, and maybe packed weights."""
        own = {
            prefix + name: value for name, value in state.items() if name not in _OF_EVERY_MODULE
        }
        # An attribute that points at a module points at one that is read in its own place.
        self._in_module = True
        inner = self._apart(own | {prefix + CLASS: class_name}, (), depth)
        self._in_module = False
        self.contents.values |= {
            (*keys, "attributes", *at): one for at, one in inner.values.items()
        }
        self.contents.unknown |= {(*keys, ".".join(at)): one for at, one in inner.unknown.items()}
        for at, tensor in inner.tensors.items():
            if (name := (*keys, ".".join(at))) not in self.contents.tensors:
                self.contents.add(name, tensor, listed=False)

    def _apart(self, fields: Mapping[Any, Any], keys: Keys, depth: int) -> Contents:
        """What `fields` hold, without adding it to the contents."""
        outer, self.contents = self.contents, Contents()
        self._children(fields.items(), keys, depth)
        inner, self.contents = self.contents, outer
        return inner

    def _object(self, value: Any, keys: Keys, depth: int) -> None:
        if isinstance(value, Placeholder):
            self._placeholder(value, keys, depth)
        elif isinstance(value, type) and issubclass(value, Placeholder):
            self.contents.values[keys] = value.name.rpartition(".")[2]
        elif isinstance(value, type | FunctionType | BuiltinFunctionType | MethodType | ModuleType):
            self.contents.values[keys] = value.__name__
        elif isinstance(value, torch.export.ExportedProgram):
            self._children(value.state_dict.items(), keys, depth)
            for name, constant in value.constants.items():
                if isinstance(constant, Tensor):
                    self.contents.add((*keys, name), constant, listed=False)
        elif isinstance(value, torch.optim.Optimizer):
            self.visit(value.state_dict(), keys, depth + 1)
        elif isinstance(value, torch.dtype | torch.device | torch.qscheme | torch.layout):
            self.contents.values[keys] = str(value)
        else:
            name = f"{type(value).__module__}.{type(value).__name__}"
            if (fields := live_fields(value)) is None:
                self.contents.unread[keys] = type(value).__name__
            else:
                self._record(name, fields, keys, depth)

    def _placeholder(self, value: Placeholder, keys: Keys, depth: int) -> None:
        if (array := as_array(value)) is not None:
            self.visit(array, keys, depth + 1)
        elif value.name.startswith("pathlib."):
            self.contents.values[keys] = PurePath(*value.args)
        elif is_module(value):
            self.contents.has_placeholders = True
            self._pickled_module(value, keys, "", depth)
        else:
            weights = self._weights
            fields = {**dict(enumerate(value.args)), **value.items, **attributes(value.state)}
            self._record(value.name, fields, keys, depth)
            if not value.name.startswith(_RECORDS + _GENERATORS):
                self.contents.has_placeholders = True
                if self._weights > weights:
                    self.contents.unknown[keys] = value.name.rpartition(".")[2]

    def _record(self, name: str, fields: Mapping[Any, Any], keys: Keys, depth: int) -> None:
        if not name.startswith(_GENERATORS):
            self.contents.values[*keys, CLASS] = name.rpartition(".")[2]
            self._children(fields.items(), keys, depth)
            return
        # The arrays in a random generator are no weights.
        weights = self._weights
        inner, self._weights = self._apart(fields, keys, depth), weights
        self.contents.values |= inner.values
        self.contents.values |= {at: digest(array) for at, array in inner.tensors.items()}
