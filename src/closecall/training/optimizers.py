"""One run's optimizer, and the state that it keeps, wherever it keeps it."""

import contextlib
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow import pytrees
from closecall.training.models import Model, given_gradients, user_code
from closecall.types.errors import Error, SideError
from closecall.types.precision import is_float

Factory = Callable[[list[Any]], Any]

# Reaches `wrapper.inner.state[parameter]["moments"][0]`, and a scheduler in a hook's closure.
_DEPTH = 6
# Settings that choose a kernel, not the maths.
_KERNEL_CHOICES = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Optimizer:
    def __init__(self, factory: Factory, model: Model, other: Model) -> None:
        self._model = model
        self._names = {id(parameter): name for name, parameter in model.parameters.items()}
        try:
            self._made = factory(list(model.parameters.values()))
        except Exception as error:
            message = f"optimizer= raised for the {model.role}: {type(error).__name__}: {error}"
            raise SideError(message) from error
        self.name = type(self._made).__name__
        # Hooks can make one of PyTorch's own optimizers do anything.
        hooked = any(isinstance(found, types.FunctionType) for _, found in self._reach())
        self.built_in = type(self._made).__module__.startswith("torch.optim") and not hooked
        if not callable(getattr(self._made, "step", None)):
            raise Error(
                f"optimizer= returned a {self.name}, which has no step(). Return one optimizer; "
                "a scheduler can be stepped from its register_step_post_hook()."
            )
        closure = inspect.signature(self._made.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise Error(
                f"{self.name} calls the model itself, so its update cannot be judged apart. "
                "Compare the models under an optimizer that needs no closure."
            )
        foreign = set(map(id, other.parameters.values())) - self._names.keys()
        if any(id(p) in foreign for group in self._groups() for p in group.get("params", ())):
            raise Error(
                f"The optimizer made for the {model.role} holds parameters of the {other.role}. "
                "Build it from the parameters that optimizer= is given."
            )

    def is_also(self, other: "Optimizer") -> bool:
        return self._made is other._made

    def apply(self, gradients: Mapping[str, Tensor]) -> None:
        with given_gradients(self._model.parameters, gradients):
            self._made.step()

    def step(self, gradients: Mapping[str, Tensor], seed: int) -> None:
        with user_code(f"The {self._model.role}'s optimizer", seed):
            self.apply(gradients)

    def tensors(self) -> dict[str, Tensor]:
        """Its float state, under names such as `.state[fc.weight].exp_avg`."""
        return {
            name: found
            for name, found in self._reach()
            if isinstance(found, Tensor) and is_float(found) and not found.is_sparse
        }

    def snapshot(self) -> Snapshot:
        holder = nn.Module()
        found = [value for _, value in self._reach()]
        vars(holder)["held"] = [
            value if isinstance(value, Tensor | dict | list) else getattr(value, "__dict__", None)
            for value in found
        ]
        return Snapshot([holder], [value for value in found if isinstance(value, Tensor)])

    def settings(self, name: str) -> dict[str, Any]:
        """The plain settings of the group that holds a parameter."""
        parameter = self._model.parameters.get(name)
        for group in self._groups():
            if any(held is parameter for held in group.get("params", ())):
                return {
                    key: value
                    for key, value in group.items()
                    if key not in _KERNEL_CHOICES and isinstance(value, int | float | str | tuple)
                }
        return {}

    def _groups(self) -> list[dict[str, Any]]:
        return list(getattr(self._made, "param_groups", ()))

    def _reach(self) -> Iterator[tuple[str, Any]]:
        seen = set(self._names)
        queue: deque[tuple[str, Any, int]] = deque([("", self._made, 0)])
        while queue:
            name, value, depth = queue.popleft()
            if id(value) in seen or isinstance(value, _NOT_STATE):
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.flags.carray:
                yield name, torch.from_numpy(value)
                continue
            yield name, value
            if depth < _DEPTH and not isinstance(value, Tensor):
                queue.extend((name + key, item, depth + 1) for key, item in self._inside(value))

    def _inside(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, types.FunctionType):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):
                    yield f".{name}", cell.cell_contents
        elif isinstance(value, Mapping):
            for place, (key, item) in enumerate(value.items()):
                owner = self._names.get(id(key), place)
                yield f".{key}" if isinstance(key, str) else f"[{owner}]", item
        else:
            yield from pytrees.children(value)


_NOT_STATE = (nn.Module, type, types.ModuleType, str, int, float, types.NoneType)
