"""Finding the tensors in modules, dicts, lists and objects."""

from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.checkpoints.readers.contents import Contents, Format, Keys, Unreadable
from closecall.checkpoints.readers.standins import StandIn, as_numpy
from closecall.types.arrays import from_numpy

# Real checkpoints nest about five deep. A container that holds itself ends here too.
MAX_DEPTH = 64
# Containers that repeat each other can spell out exponentially many names in a few bytes.
MAX_ENTRIES = 2_000_000


def contents_of(value: object, format: Format = Format.MEMORY) -> Contents:
    live = format is Format.MEMORY and isinstance(value, nn.Module)
    walk = Walk(Contents(Format.MODULE if live else format))
    walk.visit(value, ())
    return walk.contents


class Walk:
    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self._entries = 0
        self._open: set[int] = set()

    def visit(self, value: Any, keys: Keys, depth: int = 0) -> None:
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
        if isinstance(value, Tensor):
            self.contents.add(keys, value)
        elif isinstance(value, str | bytes | int | float | complex | None):
            self.contents.values[keys] = repr(value)
        elif isinstance(value, nn.Module):
            self._module(value, keys, depth)
        elif isinstance(value, Mapping):
            self._children(value.items(), keys, depth)
        elif isinstance(value, list | tuple):
            self._children(enumerate(value), keys, depth)
        elif isinstance(value, set | frozenset):
            self.contents.values[keys] = str(sorted(map(repr, value)))
        elif hasattr(value, "__array__") and not isinstance(value, type):
            self._array(np.asarray(value), keys, depth)
        elif id(value) not in self._open:
            # Objects often point back at their owners.
            self._open.add(id(value))
            self._object(value, keys, depth)
            self._open.remove(id(value))

    def _children(self, items: Iterable[tuple[Any, Any]], keys: Keys, depth: int) -> None:
        for key, item in items:
            self.visit(item, (*keys, str(key)), depth + 1)

    def _array(self, array: np.ndarray[Any, Any], keys: Keys, depth: int) -> None:
        if array.dtype.names:
            self._children(((name, array[name]) for name in array.dtype.names), keys, depth)
        elif array.dtype.hasobject:
            self.visit(array.tolist(), keys, depth + 1)
        elif array.dtype.kind in "SUMm":
            self.contents.values[keys] = repr(array.tolist())
        else:
            self.contents.add(keys, from_numpy(array))

    def _module(self, module: nn.Module, keys: Keys, depth: int) -> None:
        state = module.state_dict(keep_vars=True)
        self._children(state.items(), keys, depth)
        # A state_dict hook may have renamed a buffer, so identity counts as well as the name.
        listed = {id(value) for value in state.values()}
        for name, buffer in module.named_buffers(remove_duplicate=False):
            if name not in state and id(buffer) not in listed:
                self.contents.add((*keys, name), buffer, listed=False)

    def _object(self, value: Any, keys: Keys, depth: int) -> None:
        if isinstance(value, StandIn):
            self._stand_in(value, keys, depth)
        elif isinstance(value, type | FunctionType | MethodType | ModuleType):
            self.contents.values[keys] = str(getattr(value, "name", value.__name__))
        elif isinstance(value, torch.export.ExportedProgram):
            self._children(value.state_dict.items(), keys, depth)
            for name, constant in value.constants.items():
                if isinstance(constant, Tensor):
                    self.contents.add((*keys, name), constant, listed=False)
        elif isinstance(value, torch.optim.Optimizer):
            self.visit(value.state_dict(), keys, depth + 1)
        elif isinstance(value, torch.dtype | torch.device | torch.qscheme):
            self.contents.values[keys] = repr(str(value))
        elif hasattr(value, "__dict__"):
            self._children(vars(value).items(), keys, depth)
        else:
            self.contents.notes.append(
                f"{'.'.join(keys)} is a {type(value).__name__}, which was not compared."
            )

    def _stand_in(self, value: StandIn, keys: Keys, depth: int) -> None:
        if (array := as_numpy(value)) is not None:
            self.visit(array, keys, depth + 1)
        elif _is_module(value):
            self._pickled_module(value, keys, "", depth)
        else:
            fields = value.state if isinstance(value.state, dict) else {"state": value.state}
            self._children([*enumerate(value.args), *value.items.items()], keys, depth)
            self._children(fields.items() if value.state is not None else (), keys, depth)

    def _pickled_module(self, module: StandIn, keys: Keys, prefix: str, depth: int) -> None:
        state = module.state
        for name, tensor in (*state["_parameters"].items(), *state["_buffers"].items()):
            if tensor is not None:
                self.visit(tensor, (*keys, prefix + name), depth + 1)
                if name in state.get("_non_persistent_buffers_set", ()):
                    self.contents.unlisted.add((*keys, prefix + name))
        for name, child in state["_modules"].items():
            if _is_module(child):
                self._pickled_module(child, keys, f"{prefix}{name}.", depth + 1)
            elif child is not None:
                self.visit(child, (*keys, prefix + name), depth + 1)


def _is_module(value: object) -> bool:
    return (
        isinstance(value, StandIn)
        and isinstance(value.state, dict)
        and {"_parameters", "_buffers", "_modules"} <= value.state.keys()
    )
