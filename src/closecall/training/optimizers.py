"""One run's optimizer with its clipping, scaler and scheduler, and the state that they keep."""

import contextlib
import inspect
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.compile.private import noticing_compiled_code
from closecall.backends.torch.snapshot import Snapshot
from closecall.shadow import pytrees
from closecall.shadow.op_list import OpList
from closecall.training.models import Model, user_code
from closecall.training.screen import within_roundings
from closecall.types.errors import Error, SideError
from closecall.types.precision import is_float

# Reaches `wrapper.inner.state[parameter]["moments"][0]`, and a scheduler in a hook's closure.
_DEPTH = 7
_PARTS = ("optimizer", "scheduler", "scaler")
_NOT_STATE = (nn.Module, type, types.ModuleType, str, int, float, types.NoneType)
# Settings that choose a kernel, not the maths.
_KERNEL_CHOICES = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Optimizer:
    def __init__(self, model: Model, other: Model) -> None:
        self._model = model
        self._names = {id(parameter): name for name, parameter in model.parameters.items()}
        # The gradients that its `zero_grad` leaves in place, to which the next ones are added.
        self._left: dict[str, Tensor] = {}
        self._made = self._make("optimizer", list(model.parameters.values()))
        self.name = type(self._made).__name__
        # Hooks can make one of PyTorch's own optimizers do anything.
        hooked = any(isinstance(found, types.FunctionType) for _, found in self._reach(self._made))
        self.built_in = type(self._made).__module__.startswith("torch.optim") and not hooked
        if _needs_arguments(self._made):
            raise Error(
                f"{self.name} calls the model itself, so its update cannot be judged apart. "
                "Compare the models under an optimizer that needs no closure."
            )
        others = set(map(id, other.parameters.values())) - self._names.keys()
        if others & self._held():
            raise Error(
                f"The optimizer made for the {model.role} holds parameters of the {other.role}. "
                "Build it from the parameters that optimizer= is given."
            )
        self._scheduler = self._make("scheduler", self._made)
        if self._scheduler is not None and _needs_arguments(self._scheduler):
            raise Error(
                f"{type(self._scheduler).__name__}.step() needs an argument, such as a validation "
                "metric. Return an object whose step() passes it one."
            )
        self._scaler = self._make("scaler")
        if self._scaler is not None:
            # A GradScaler makes its tensors at its first use.
            with user_code(f"The {model.role}'s scaler", 0):
                self._scaler.scale(
                    torch.ones((), device=next(iter(model.parameters.values())).device)
                )

    def _make(self, name: str, *arguments: Any) -> Any:
        if (factory := getattr(self._model.recipe, name)) is None:
            return None
        try:
            made = factory(*arguments)
        except Exception as error:
            message = f"{name}= raised for the {self._model.role}: {type(error).__name__}: {error}"
            raise SideError(message) from error
        if not callable(getattr(made, "step", None)):
            raise Error(
                f"{name}= returned a {type(made).__name__}, which has no step(). Return one {name}."
            )
        return made

    def require_apart_from(self, other: "Optimizer") -> None:
        for name, own, others in zip(_PARTS, self._parts(), other._parts(), strict=True):
            if own is others and own is not None:
                raise Error(f"{name}= returned the same object twice. Make a new one at each call.")

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.get_scale())

    def apply(self, gradients: Mapping[str, Tensor], *, schedule: bool = True) -> None:
        """All that a training loop does after backward. `gradients` are free of the loss scale."""
        parameters, clip, scaler = self._model.parameters, self._model.recipe.clip, self._scaler
        with _given_gradients(parameters, gradients, self.loss_scale, self._left):
            if clip and scaler is not None:
                scaler.unscale_(self._made)
            if clip:
                clip(list(self.trained().values()))
            if scaler is None:
                self._made.step()
            else:
                scaler.step(self._made)
                scaler.update()
            self._left.clear()
            if hasattr(self._made, "zero_grad") and (held := self._held()):
                self._made.zero_grad()
                self._left.update(
                    (name, p.grad)
                    for name, p in parameters.items()
                    if id(p) in held and p.grad is not None
                )
        if schedule and self._scheduler is not None:
            self._scheduler.step()

    def step(self, gradients: Mapping[str, Tensor], seed: int) -> None:
        with user_code(f"The {self._model.role}'s optimizer", seed):
            self.apply(gradients)

    def report_overflow(self, gradients: Mapping[str, Tensor], seed: int) -> None:
        """The scaler should then skip the update, and lower its scale."""
        with user_code(f"The {self._model.role}'s scaler", seed):
            self.apply(gradients, schedule=False)

    def listed_step(
        self, gradients: Mapping[str, Tensor], seed: int, undo: Callable[[], None]
    ) -> bytes | None:
        """`step`, returning a digest of its ops and scalars, or None if some cannot be seen."""
        state = self._reach(self._scaler) if self._scaler is not None else ()
        named = {f"scaler{name}": found for name, found in state if isinstance(found, Tensor)}
        named |= {f"gradient of {name}": gradient for name, gradient in gradients.items()}
        ops = OpList(named | self.tensors() | self._model.parameters, {})
        with noticing_compiled_code() as compiler, ops.listing():
            self.step(gradients, seed)
        if compiler.entered:
            # Listing sets compiled code aside, and that is what training would run.
            undo()
            self.step(gradients, seed)
            return None
        return ops.digest

    def trained(self) -> dict[str, Tensor]:
        """The parameters in its groups; all of them if it steps copies, or has no groups."""
        held, parameters = self._held(), self._model.parameters
        return {name: p for name, p in parameters.items() if id(p) in held} or parameters

    def tensors(self) -> dict[str, Tensor]:
        """Its float state, under names such as `.state[fc.weight].exp_avg`."""
        return {
            name: found
            for name, found in self._reach(self._made, self._left)
            if isinstance(found, Tensor) and is_float(found) and not found.is_sparse
        }

    def snapshot(self) -> Snapshot:
        holder = nn.Module()
        found = [value for _, value in self._reach(self._parts(), self._left)]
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

    def finer_settings(self, other: "Optimizer") -> dict[str, Tensor]:
        """For a setting that it holds as a float32 tensor, the number that the other one has."""
        names = {id(tensor): name for name, tensor in self.tensors().items()}
        found: dict[str, Tensor] = {}
        for own, others in zip(self._groups(), other._groups(), strict=False):
            for key, held in own.items():
                if id(held) in names and isinstance(number := others.get(key), float):
                    exact = torch.full_like(held, number, dtype=torch.float64)
                    found |= {names[id(held)]: exact} if within_roundings(held, exact) else {}
        return found

    def _parts(self) -> tuple[Any, Any, Any]:
        return self._made, self._scheduler, self._scaler

    def _held(self) -> set[int]:
        return {id(parameter) for group in self._groups() for parameter in group.get("params", ())}

    def _groups(self) -> list[dict[str, Any]]:
        return list(getattr(self._made, "param_groups", ()))

    def _reach(self, root: Any, gradients: object = None) -> Iterator[tuple[str, Any]]:
        seen = set(self._names)
        queue: deque[tuple[str, Any, int]] = deque([("", root, 0), (".grad", gradients, 0)])
        while queue:
            name, value, depth = queue.popleft()
            if id(value) in seen or isinstance(value, _NOT_STATE):
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.flags.carray:
                yield name, torch.from_numpy(value)
                continue
            yield name, value
            if isinstance(value, Tensor) and value.is_leaf:
                queue.append((f"{name}.grad", value.grad, depth))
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


def _needs_arguments(stepper: Any) -> bool:
    # A scheduler replaces its optimizer's `step` by a function whose signature still has `self`.
    return any(
        given.default is given.empty and given.kind is given.POSITIONAL_OR_KEYWORD
        for name, given in inspect.signature(stepper.step).parameters.items()
        if name != "self"
    )


@contextlib.contextmanager
def _given_gradients(
    parameters: Mapping[str, Tensor],
    gradients: Mapping[str, Tensor],
    scale: float,
    left: Mapping[str, Tensor],
) -> Iterator[None]:
    """Copies, because an optimizer may write to a gradient or keep it."""
    try:
        for name, parameter in parameters.items():
            gradient = gradients.get(name)
            if gradient is not None and scale != 1:
                gradient = gradient * scale
            if name in left:
                held = left[name]
                parameter.grad = held if gradient is None else held.add_(gradient.to(held.device))
            elif gradient is None:
                parameter.grad = None
            elif gradient.is_sparse:
                parameter.grad = gradient.to(parameter.device, parameter.dtype, copy=True)
            else:
                # Fused optimizers want the parameter's own strides.
                parameter.grad = torch.empty_like(parameter).copy_(gradient)
        yield
    finally:
        for parameter in parameters.values():
            parameter.grad = None
