"""Finding the modules and tensors that a callable uses."""

import functools
import types
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from closecall.shadow import private
from closecall.shadow.pytrees import children
from closecall.types.trace import State

# Far enough for `self.pipeline.parts["encoder"]` behind two wrappers; a bound on both keeps a
# closure over a data set or a whole framework from being crawled.
_MAX_DEPTH = 8
_MAX_OBJECTS = 20_000

Root = nn.Module | Tensor


def find_roots(side: Callable[..., Any]) -> dict[str, Root]:
    """Modules and loose tensors within reach, under the names that the code knows them by."""
    roots: dict[str, Root] = {}
    seen: dict[int, Any] = {}
    queue: deque[tuple[str, Any, int]] = deque([("", side, 0)])
    while queue and len(seen) < _MAX_OBJECTS:
        name, value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, str | int | float | type | types.ModuleType):
            continue
        seen[id(value)] = value
        if isinstance(value, Root):
            name = name.removeprefix(".")
            while name in roots:
                name += "'"
            roots[name] = value
        elif depth < _MAX_DEPTH:
            queue.extend(
                (child_name, child, depth + 1) for child_name, child in references(name, value)
            )
    return _outermost(roots)


def references(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"partial[{index}]", item) for index, item in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, types.MethodType):
        yield name or "self", value.__self__
        yield name, value.__func__
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif isinstance(value, dict | list | tuple) or not from_torch(type(value)):
        yield from ((name + suffix, child) for suffix, child in children(value))
        if callable(value):
            yield name, type(value).__call__


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    if not function.__globals__.get("__name__", "").startswith("torch."):
        for name in names_in(code):
            if name in function.__globals__:
                yield name, function.__globals__[name]


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def from_torch(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] == "torch"


def _outermost(roots: dict[str, Root]) -> dict[str, Root]:
    inner = {
        id(part)
        for root in roots.values()
        if isinstance(root, nn.Module)
        for part in (*root.modules(), *root.parameters(), *root.buffers())
        if part is not root
    }
    return {name: root for name, root in roots.items() if id(root) not in inner}


def used_roots(roots: dict[str, Root], read: Container[object]) -> dict[str, Root]:
    """Code that can reach both models, as a test class can, must be charged only with its own."""

    def is_used(root: Root) -> bool:
        tensors = [root] if isinstance(root, Tensor) else [*root.parameters(), *root.buffers()]
        stored = [tensor for tensor in tensors if private.has_storage(tensor)]
        return not stored or any(tensor.untyped_storage() in read for tensor in stored)

    return {name: root for name, root in roots.items() if is_used(root)}


@dataclass(frozen=True)
class Holdings:
    """The modules and loose tensors of a side."""

    roots: dict[str, Root]

    def modules(self) -> list[tuple[str, nn.Module]]:
        return [
            pair for prefix, root in self._prefixed() for pair in root.named_modules(prefix=prefix)
        ]

    def state(self) -> State:
        tensors = {name: root for name, root in self.roots.items() if isinstance(root, Tensor)}
        parameters = {name for name, tensor in tensors.items() if tensor.requires_grad}
        for prefix, root in self._prefixed():
            for path, module in root.named_modules(prefix=prefix, remove_duplicate=False):
                own = dict(module.named_parameters(path, recurse=False, remove_duplicate=False))
                parameters |= own.keys()
                tensors |= own
                tensors |= module.named_buffers(path, recurse=False, remove_duplicate=False)
        names_of: dict[int, list[str]] = {}
        for name, tensor in tensors.items():
            if name in parameters:
                names_of.setdefault(id(tensor), []).append(name)
        return State(
            tensors=tensors,
            parameters=frozenset(parameters),
            trainable=frozenset(name for name, tensor in tensors.items() if tensor.requires_grad),
            is_module="" in self.roots,
            ties=tuple(tuple(names) for names in names_of.values() if len(names) > 1),
            training={name: getattr(module, "training", False) for name, module in self.modules()},
        )

    def attribute_tensors(self) -> dict[str, Tensor]:
        """Unregistered tensors. Many are leftovers of earlier calls, so they are not state."""
        return {
            f"{path}.{name}".removeprefix("."): value
            for path, module in self.modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        }

    def _prefixed(self) -> list[tuple[str, nn.Module]]:
        """`lambda x: model(x)` gets the names that `model` has."""
        modules = [(name, root) for name, root in self.roots.items() if isinstance(root, nn.Module)]
        weighty = [root for _, root in modules if next(root.parameters(), None) is not None]
        main = weighty or [root for _, root in modules]
        return [
            ("" if len(main) == 1 and root is main[0] else name, root) for name, root in modules
        ]
