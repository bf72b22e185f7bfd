"""Putting a side's modules and tensors back as the caller gave them."""

import contextlib
import copy
import functools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.torch.copies import Copy, copies_of
from closecall.shadow import private
from closecall.shadow.storage import geometry, laid_over

# Reaches `self.cache.layers[0].keys`, and stops short of whole frameworks.
_ATTRIBUTE_DEPTH = 5
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_REGISTRIES = ("_parameters", "_buffers")


class _Saved(NamedTuple):
    tensor: Tensor
    # The same memory, which is still there if the call assigns to `.data`.
    alias: Tensor
    copy: Copy
    version: int | None
    requires_grad: bool
    grad: Tensor | None


class Snapshot:
    def __init__(
        self, modules: Iterable[nn.Module], tensors: Iterable[Tensor], objects: Iterable[Any] = ()
    ) -> None:
        """`objects` are random generators, and objects whose attributes are their state."""
        self._found: dict[int, Tensor] = {id(tensor): tensor for tensor in tensors}
        self._given = set(self._found)
        self._registries: list[tuple[Any, dict[str, Any]]] = []
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._rewinds: list[Callable[[], object]] = []
        for module in modules:
            registries = [getattr(module, name) for name in _REGISTRIES]
            self._registries += [(registry, dict(registry.items())) for registry in registries]
            # DDP's own attributes go with its reducer, which cannot be put back.
            if not isinstance(module, nn.parallel.DistributedDataParallel):
                self._remember(vars(module), 0)
        for value in objects:
            self._remember(value if isinstance(value, GENERATORS) else vars(value), 0)
        for registry, _ in self._registries:
            self._containers.pop(id(registry), None)
        found = list(self._found.values())
        aliases = [tensor.detach() for tensor in found]
        self._saved = {
            id(t): _Saved(
                t, alias, kept, private.version(t), t.requires_grad, t.grad if t.is_leaf else None
            )
            for t, alias, kept in zip(found, aliases, copies_of(aliases), strict=True)
        }

    def before(self, tensor: Tensor) -> Tensor:
        return self._saved[id(tensor)].copy.values

    def changed(self, tensor: Tensor, original: Tensor) -> bool:
        """Whether `tensor`, found where `original` was, has been written to or replaced."""
        saved = self._saved[id(original)]
        if tensor is not original or private.version(tensor) != saved.version:
            return True
        return private.has_storage(tensor) and not saved.copy.equals(tensor)

    def clear_gradients(self) -> None:
        for saved in self._saved.values():
            if saved.tensor.is_leaf:
                saved.tensor.grad = None

    @contextlib.contextmanager
    def lending_gradients(self, objects: Iterable[Any]) -> Iterator[None]:
        """An optimizer that steps before a backward pass gets the gradients that were cleared."""

        def lend(held: list[Tensor], *_: Any) -> None:
            for tensor in held if all(own.grad is None for own in held) else ():
                if (gradient := self._saved[id(tensor)].grad) is not None:
                    tensor.grad = gradient.clone()

        with contextlib.ExitStack() as hooks:
            for optimizer in (own for own in objects if isinstance(own, torch.optim.Optimizer)):
                groups = optimizer.param_groups
                held = [t for group in groups for t in group["params"] if id(t) in self._saved]
                if any(self._saved[id(tensor)].grad is not None for tensor in held):
                    hook = functools.partial(lend, held)
                    hooks.enter_context(optimizer.register_step_pre_hook(hook))
            yield

    def restore_tensors(self) -> None:
        for registry, entries in self._registries:
            for name, tensor in entries.items():
                if name not in registry or registry[name] is not tensor:
                    registry[name] = tensor
        for saved in self._saved.values():
            _restore(saved)
        for rewind in self._rewinds:
            rewind()

    def attributes_changed(self) -> bool:
        return any(not _same_items(now, then) for now, then in self._containers.values())

    def attributes_written(self) -> bool:
        """Whether an op wrote in place to a tensor that is no parameter or buffer."""
        others = (saved for key, saved in self._saved.items() if key not in self._given)
        return any(private.version(saved.tensor) != saved.version for saved in others)

    def restore(self) -> None:
        for container, items in (*self._containers.values(), *self._registries):
            if isinstance(container, dict | list | set | deque) and not _same_items(
                container, items
            ):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        self.restore_tensors()

    def _remember(self, value: Any, depth: int) -> None:
        if isinstance(value, Tensor):
            self._found[id(value)] = value
        elif isinstance(value, torch.Generator):
            state = value.get_state()
            self._rewinds.append(lambda: value.set_state(state))
        elif isinstance(value, np.random.Generator):
            stream = copy.deepcopy(value.bit_generator.state)
            self._rewinds.append(lambda: setattr(value.bit_generator, "state", stream))
        elif isinstance(value, np.random.RandomState):
            self._rewinds.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self._rewinds.append(functools.partial(value.setstate, value.getstate()))
        elif type(value) is np.ndarray and value.flags.writeable:
            self._rewinds.append(functools.partial(np.copyto, value, value.copy()))
        elif depth > _ATTRIBUTE_DEPTH or id(value) in self._containers:
            return
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                items = dict(value) if isinstance(value, dict) else list(value)
                self._containers[id(value)] = value, items
            for item in value.values() if isinstance(value, dict) else value:
                self._remember(item, depth + 1)
        elif _is_plain_object(value):
            self._remember(vars(value), depth)


def _is_plain_object(value: object) -> bool:
    """Not code, and not torch's machinery, whose caches must live on."""
    package = str(type(value).__module__).partition(".")[0]
    machinery = package in ("torch", "builtins", "logging", "threading")
    return isinstance(getattr(value, "__dict__", None), dict) and not (machinery or callable(value))


def _same_items(now: Any, then: Any) -> bool:
    if len(now) != len(then):
        return False
    if isinstance(now, dict):
        return all(key in now and now[key] is item for key, item in then.items())
    return all(item is earlier for item, earlier in zip(now, then, strict=True))


def _restore(saved: _Saved) -> None:
    tensor, alias = saved.tensor, saved.alias
    if private.has_storage(alias):
        moved = tensor.untyped_storage() is not alias.untyped_storage()
        if moved or geometry(tensor) != geometry(alias):
            tensor.data = alias
        if not saved.copy.equals(alias):
            laid_over(alias.untyped_storage(), alias, alias.dtype).copy_(saved.copy.values)
    if saved.version is not None and private.version(tensor) != saved.version:
        private.restore_version(tensor, saved.version)
    if tensor.is_leaf:
        tensor.requires_grad_(saved.requires_grad)
        tensor.grad = saved.grad
    elif not saved.requires_grad:
        # An in-place update has tied a buffer into the graph of the call.
        tensor.detach_()
