"""Another runtime as a step in a torch program.

A runtime supplies its results and, if it can, their gradients and float64 values. The bridge turns
them into torch tensors with shadows, so `loss`, `select` and location work as for any other side.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from closecall.backends.recorder import Recorder, Value
from closecall.shadow import private, pytrees
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.types.errors import SideError
from closecall.types.steps import Intermediates
from closecall.types.trace import Capability, State


class Runtime(abc.ABC):
    """Subclass this, write `forward`, and give an instance to `RuntimeSide`.

    Every other method is optional, and gives the judge more evidence.
    """

    # Names the runtime in a report, as in "no float64 shadow for ONNX Runtime".
    label = "the runtime"
    # The weights, by name. They are paired with the other side's and compared.
    parameters: Mapping[str, Tensor] = {}
    buffers: Mapping[str, Tensor] = {}
    # Whether `forward` gets the weights, after the arguments. They need that to get gradients.
    takes_weights = False
    # Remarks for the report, such as that an input was cast.
    notes: Sequence[str] = ()
    # `RuntimeSide` sets the first for a run whose intermediates it wants, and reads the second.
    tapping: State | None = None
    tapped: Intermediates | None = None

    @abc.abstractmethod
    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        """The runtime's own results, in memory that it will not write to again."""

    def backward(self, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        """A gradient for each input. There is a cotangent for each output, zero if unused."""
        raise NotImplementedError

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        """The results in float64, each step entered with `recorder.step`. None if it cannot."""
        return None

    def exact_backward(
        self, inputs: list[Value], cotangents: list[Value], recorder: Recorder
    ) -> list[Value | None] | None:
        return None

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        """`forward`, with the real values on its way. The step-by-step test is made on them."""
        raise NotImplementedError

    def load_weights(self, changed: Mapping[str, Tensor]) -> None:
        """Unless `takes_weights`: use these in place of the stored ones. Empty puts all back."""
        raise SideError(f"{self.label} cannot run with other weights.")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        """From the user's arguments to the result that the user sees, by way of `apply`.

        By default `forward` gets the arguments' tensors in order, and one output is no tuple.
        """
        leaves = pytrees.argument_leaves(args, kwargs).values()
        inputs = [tensor for tensor in map(pytrees.as_tensor, leaves) if tensor is not None]
        results = self.apply([*inputs, *weights])
        return results[0] if len(results) == 1 else tuple(results)

    def apply(self, inputs: list[Tensor]) -> list[Tensor]:
        """`forward`, with results that carry their gradients and shadows."""
        if self.tapping is not None:
            with private.unwatched(), torch.no_grad():
                detached = [tensor.detach() for tensor in inputs]
                outputs, self.tapped = self.tapped_forward(detached, self.tapping)
            return outputs
        if Capability.GRADIENTS in self.capabilities:
            return list(_Bridge.apply(self, *inputs))  # type: ignore[no-untyped-call]
        return _forward(self, inputs)

    @property
    def capabilities(self) -> Capability:
        """They follow from the methods that the subclass has written."""
        found = Capability.RERUNS
        if type(self).backward is not Runtime.backward:
            found |= Capability.GRADIENTS
        if type(self).exact_forward is not Runtime.exact_forward:
            found |= Capability.EXACT_VALUES
        if type(self).tapped_forward is not Runtime.tapped_forward:
            found |= Capability.INTERMEDIATES
        return found


def _forward(runtime: Runtime, inputs: Sequence[Tensor]) -> list[Tensor]:
    observer = _active_observer()
    for mode in private.active_modes():
        if isinstance(mode, OpList):
            mode.replayed(runtime.label)
    with private.unwatched(), torch.no_grad():
        reals = runtime.forward([tensor.detach() for tensor in inputs])
        if observer is None:
            return reals
        recorder = Recorder(observer)
        given = list(map(recorder.given, inputs))
        exacts = runtime.exact_forward(given, recorder)
        values: Sequence[Value | None] = exacts or [None] * len(reals)
        return [
            recorder.deliver(runtime.label, *pair, given)
            for pair in zip(reals, values, strict=True)
        ]


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, runtime: Runtime, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.runtime = runtime
        ctx.save_for_backward(*inputs)
        return tuple(_forward(runtime, inputs))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        runtime, observer = ctx.runtime, _active_observer()
        with private.unwatched():
            inputs = [tensor.detach() for tensor in ctx.saved_tensors]
            reals = runtime.backward(inputs, list(cotangents))
            if observer is None:
                return None, *reals
            recorder = Recorder(observer)
            given, seeds = (list(map(recorder.given, group)) for group in (inputs, cotangents))
            values = runtime.exact_backward(given, seeds, recorder) or [None] * len(reals)
            return None, *(
                None
                if real is None
                else recorder.deliver(runtime.label, real, value, given + seeds)
                for real, value in zip(reals, values, strict=True)
            )


def _active_observer() -> Observer | None:
    return next((mode for mode in private.active_modes() if isinstance(mode, Observer)), None)
