"""Another runtime as a step in a torch program.

A runtime supplies its results and, if it can, their float64 values. The bridge makes them torch
tensors with gradients and shadows, so `loss`, `select` and location work as for any other side.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from closecall.model.graph import Origin, Place
from closecall.shadow import private
from closecall.shadow.call import is_float
from closecall.shadow.ledger import Unseen
from closecall.shadow.observer import Observer


class Value(NamedTuple):
    real: Tensor
    # Float64 for a float; an integer's own values.
    exact: Tensor
    node: int


class Recorder:
    """Enters a runtime's values in the graph of the observed run."""

    def __init__(self, observer: Observer) -> None:
        self._ledger = observer.ledger
        self.place, _ = observer.places.here(len(self._ledger.nodes))

    def given(self, tensor: Tensor) -> Value:
        tensor = tensor.detach()
        node = self._ledger.node_of(tensor, self.place)
        return Value(tensor, self._ledger.exact(tensor), node)

    def constant(self, real: Tensor, name: str | None = None, *, weight: bool = False) -> Value:
        """Use the exact value that this returns: the judge may have seeded or shaken it."""
        outer, self._ledger.unseen = self._ledger.unseen, None
        value = self.given(real)
        self._ledger.unseen = outer
        node = self._ledger.nodes[value.node]
        node.name = name
        if weight and is_float(real):
            node.origin, node.live = Origin.PARAMETER, True
        return value

    def step(
        self,
        op: str,
        place: Place,
        parents: Sequence[Value],
        exact: Tensor,
        real: Tensor,
        *,
        moved: bool = False,
        **details: Any,
    ) -> Value:
        """One op's result. If its real value is unknown, pass `exact` cast to the real dtype.

        `details` are further fields of `Node`, such as `settings` and `output`. Go on with the
        exact value that this returns.
        """
        real, shaker = real.clone(memory_format=torch.contiguous_format), self._ledger.shaker
        cell = self._ledger.start(real)
        if is_float(real):
            live = any(self._ledger.nodes[parent.node].live for parent in parents)
            cell.write(
                real, shaker.result(exact, real.dtype, live) if shaker and not moved else exact
            )
        origin = Origin.MOVED if moved else Origin.COMPUTED
        self._ledger.written(real, op, origin, place, tuple(p.node for p in parents), **details)
        return Value(real, self._ledger.exact(real) if is_float(real) else exact, cell.node)

    def deliver(self, label: str, real: Tensor, value: Value | None, given: list[Value]) -> Tensor:
        """The tensor that the torch program gets: the runtime's real result, with its shadow."""
        if value is None or value.exact.shape != real.shape:
            real = real.clone()
            self._ledger.start(real)
            self._ledger.restart(real, Unseen(label, self.place, tuple(v.node for v in given)))
            return real
        made = self._ledger.nodes[value.node]
        # Integers have no shadow, so the program follows the exact ones.
        real = real if is_float(real) else value.exact.to(real.dtype)
        return self.step(
            made.op, made.place, [value], value.exact, real, moved=True, sealed=True
        ).real


class Runtime(Protocol):
    # Names it in a report, as in "no float64 shadow for ONNX Runtime".
    label: str
    differentiable: bool

    def forward(self, inputs: list[Tensor]) -> list[Tensor]: ...

    def backward(self, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        """A gradient for each input. There is a cotangent for each output, zero if unused."""

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        """None if the runtime has no float64 form."""

    def exact_backward(
        self, inputs: list[Value], cotangents: list[Value], recorder: Recorder
    ) -> list[Value | None] | None: ...


def call_runtime(runtime: Runtime, inputs: list[Tensor]) -> list[Tensor]:
    if runtime.differentiable:
        return list(_Bridge.apply(runtime, *inputs))  # type: ignore[no-untyped-call]
    return _forward(runtime, inputs)


def _forward(runtime: Runtime, inputs: Sequence[Tensor]) -> list[Tensor]:
    observer = _active_observer()
    with private.unwatched(), torch.no_grad():
        reals = runtime.forward([tensor.detach() for tensor in inputs])
        if observer is None:
            return reals
        recorder = Recorder(observer)
        given = list(map(recorder.given, inputs))
        values: Sequence[Value | None] = runtime.exact_forward(given, recorder) or [None] * len(
            reals
        )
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


def active_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()


def _active_observer() -> Observer | None:
    return next((mode for mode in active_modes() if isinstance(mode, Observer)), None)
