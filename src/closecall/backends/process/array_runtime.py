"""A worker's callable on arrays, as a runtime of the bridge."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.process.array_records import Abilities, ArrayStep, Slot, filled
from closecall.backends.recorder import Recorder, Value
from closecall.shadow import pytrees
from closecall.types.arrays import to_tensor
from closecall.types.errors import Error
from closecall.types.graph import Place
from closecall.types.precision import is_float
from closecall.types.steps import Intermediates, Tap
from closecall.types.trace import Capability, State
from closecall.workers.packing import Array
from closecall.workers.worker import Worker


class ArrayRuntime(Runtime):
    takes_weights = True

    def __init__(self, worker: Worker, abilities: Abilities) -> None:
        self.label, self._worker, self._abilities = abilities.label, worker, abilities
        self.parameters = {name: to_tensor(array) for name, array in abilities.parameters.items()}
        self.buffers = {name: to_tensor(array) for name, array in abilities.buffers.items()}
        # The rest describes the latest call. `_slots` are the arguments that are tensors.
        self._arguments: dict[Slot, Any] = {}
        self._slots: list[Slot] = []
        self._outline: Any = None
        self._device = torch.device("cpu")
        self._outputs: list[Tensor] = []
        self._gradients: list[Tensor | None] = []

    @property
    def capabilities(self) -> Capability:
        able = self._abilities
        found = Capability.TORCH if able.vjp else Capability.TORCH & ~Capability.GRADIENTS
        return found | Capability.INTERMEDIATES if able.intermediates and not able.exact else found

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        named = zip((*self.parameters, *self.buffers), weights, strict=True)
        self._arguments = dict([*enumerate(args), *named, *kwargs.items()])
        for slot, value in self._arguments.items():
            inside = () if isinstance(value, Tensor) else pytrees.leaves(value, "")
            if any(isinstance(leaf, Tensor) for _, leaf in inside):
                raise Error(
                    f'Argument {slot!r} has tensors inside. With arrays="numpy", '
                    "pass each tensor as an argument of its own."
                )
        inputs = {slot: t for slot, t in self._arguments.items() if isinstance(t, Tensor)}
        self._slots = list(inputs)
        self._device = next((tensor.device for tensor in inputs.values()), self._device)
        outputs = self.apply(list(inputs.values()))
        return filled(self._outline, outputs)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        self._outline, arrays = self._call("forward", False, inputs)
        self._outputs = list(map(self._tensor, arrays))
        return [output.clone() for output in self._outputs]

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        steps: dict[str, ArrayStep] = self._call("steps", False, inputs)
        taps = [Tap(name, to_tensor(step.value)) for name, step in steps.items()]
        return self.forward(inputs), Intermediates(taps=taps)

    def backward(self, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        found = self._call("backward", False, inputs, self._outline, cotangents)
        self._gradients = [
            self._tensor(found[slot]).to(like) if slot in found and is_float(like) else None
            for slot, like in zip(self._slots, inputs, strict=True)
        ]
        return self._gradients

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        if not self._abilities.exact:
            return None
        inputs = _perturbed(inputs, recorder)
        _, arrays = self._call("forward", True, [value.exact for value in inputs])
        if [array.shape for array in arrays] != [tuple(real.shape) for real in self._outputs]:
            # A near-tie can change a shape, which leaves nothing to lay side by side.
            return None
        steps = self._record_steps(inputs, recorder) if self._abilities.intermediates else []
        place = Place("forward", function=self.label)
        latest = [value for _, value in steps[-1:]]
        outputs = []
        for array, real in zip(arrays, self._outputs, strict=True):
            exact = self._tensor(array)
            same = (v for step, v in reversed(steps) if np.array_equal(step, array, equal_nan=True))
            outputs.append(
                next(same, None)
                or recorder.step(self.label, place, [*latest, *inputs], exact, real)
            )
        return outputs

    def exact_backward(
        self, inputs: list[Value], cotangents: list[Value], recorder: Recorder
    ) -> list[Value | None] | None:
        if not self._abilities.exact:
            return None
        inputs, cotangents = _perturbed(inputs, recorder), _perturbed(cotangents, recorder)
        exacts, upstream = ([value.exact for value in group] for group in (inputs, cotangents))
        found = self._call("backward", True, exacts, self._outline, upstream)
        place = Place("backward", function=f"{self.label}.vjp")
        return [
            recorder.step("vjp", place, [*cotangents, *inputs], self._tensor(found[slot]), real)
            if real is not None and slot in found
            else None
            for slot, real in zip(self._slots, self._gradients, strict=True)
        ]

    def _record_steps(self, inputs: list[Value], recorder: Recorder) -> list[tuple[Array, Value]]:
        exacts: dict[str, ArrayStep] = self._call("steps", True, [value.exact for value in inputs])
        reals: dict[str, ArrayStep] = self._call("steps", False, [value.real for value in inputs])
        if clashes := [
            name for name, step in exacts.items() if name in self._slots and step.inputs
        ]:
            raise Error(f"{clashes[0]} names both an argument and an intermediate. Rename one.")
        known = dict(zip(self._slots, inputs, strict=True))
        dtype = next((t.dtype for t in self._outputs if t.is_floating_point()), torch.float32)
        recorded: list[tuple[Array, Value]] = []
        for name, step in exacts.items():
            exact = self._tensor(step.value)
            if name in reals and reals[name].value.shape == step.value.shape:
                real = self._tensor(reals[name].value)
            else:
                real = exact.to(dtype) if exact.is_floating_point() else exact
            if step.inputs is None:
                parents = [*(value for _, value in recorded[-1:]), *inputs]
            else:
                parents = [known[slot] for slot in step.inputs if slot in known]
            place = Place("forward", module=name)
            known[name] = recorder.step(
                step.op, place, parents, exact, real, settings=step.settings
            )
            recorded.append((step.value, known[name]))
        return recorded

    def _call(self, method: str, exact: bool, inputs: list[Tensor], *more: object) -> Any:
        arguments = self._arguments | dict(zip(self._slots, inputs, strict=True))
        return self._worker.call(method, exact, arguments, *more)

    def _tensor(self, array: Array) -> Tensor:
        return to_tensor(array).to(self._device)


def _perturbed(values: list[Value], recorder: Recorder) -> list[Value]:
    """The side's inner roundings are out of reach, so they are imitated at its arguments."""

    def perturbed(value: Value) -> Value:
        if not value.exact.is_floating_point():
            return value
        # Whole numbers may be indices, which MXNet passes as floats.
        whole = value.exact == value.exact.round()
        return value._replace(exact=value.exact.where(whole, recorder.terms(value)))

    return list(map(perturbed, values))
