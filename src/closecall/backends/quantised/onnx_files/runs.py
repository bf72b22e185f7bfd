"""Running an ONNX graph so that the outputs of some of its nodes can be seen and replaced."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx
from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.machines import Stepwise
from closecall.backends.onnx.runtime import OnnxRuntime
from closecall.backends.onnx.sessions import Kernels
from closecall.backends.onnx.walk import Item, plain, walk

# From the name of an output, the input that led to it and its value, to the value to go on with.
Show = Callable[[str, Tensor, Tensor], Tensor]
Forward = Callable[[list[Tensor]], list[Tensor]]

_SHOW = "closecall.Show"


class Rerouted(Runtime):
    """It takes arguments and names results as a file does, and computes them with `forward`."""

    def __init__(self, runtime: OnnxRuntime, forward: Forward) -> None:
        self._runtime, self._forward = runtime, forward

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return self._forward(inputs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        inputs = list(self._runtime.bind(args, kwargs).values())
        return self._runtime.named(self.apply(inputs))


def node_by_node(
    runtime: OnnxRuntime, shown: Mapping[str, str], show: Show, inputs: list[Tensor]
) -> list[Tensor]:
    """`shown` has the name of the input for each output that is to be shown."""

    def steps() -> Iterator[Step]:
        for step in runtime.model.body.steps:
            yield step
            if (output := step.key) in shown:
                node = onnx.helper.make_node("Show", [shown[output], output], [output])
                yield dataclasses.replace(step, proto=node, op=_SHOW, inputs=tuple(node.input))

    body = dataclasses.replace(runtime.model.body, steps=tuple(steps()))
    results = walk(_Showing(runtime.kernels, show), body, list(map(plain, inputs)))
    return [value.real.clone() for value in results]


class _Showing(Stepwise):
    def __init__(self, kernels: Kernels, show: Show) -> None:
        super().__init__(kernels)
        self._show = show

    def apply(self, step: Step, operands: list[Any]) -> list[Item]:
        if step.op != _SHOW:
            return super().apply(step, operands)
        return [plain(self._show(step.key, *(value.real for value in operands)))]
