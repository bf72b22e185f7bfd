"""Another runtime as a step in a torch program.

A runtime supplies its results and, if it can, their float64 values. The bridge makes them torch
tensors with gradients and shadows, so `loss`, `select` and location work as for any other side.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.call import widen
from closecall.shadow.memory import UnshadowedOp
from closecall.shadow.observer import Observer
from closecall.shadow.op_list import OpList
from closecall.types.graph import Origin, Place
from closecall.types.precision import FLOAT64, is_float, precision_of

# A rounded constant all but never lands on a decimal this short.
_SHORT_DIGITS = 4


class Value(NamedTuple):
    real: Tensor
    # Float64 for a float; an integer's own values.
    exact: Tensor
    # None for a number that needs no node.
    node: int | None


def _nodes(values: Iterable[Value]) -> tuple[int, ...]:
    return tuple(value.node for value in values if value.node is not None)


class Recorder:
    """Enters a runtime's values in the graph of the observed run."""

    def __init__(self, observer: Observer) -> None:
        self._memory, self._decisions = observer.memory, observer.decisions
        self.place, _ = observer.places.here(len(self._memory.nodes))

    def given(self, tensor: Tensor) -> Value:
        tensor = tensor.detach()
        node = self._memory.node_of(tensor, self.place)
        return Value(tensor, self._memory.exact(tensor), node)

    def constant(self, real: Tensor, name: str | None = None, *, weight: bool = False) -> Value:
        """Use the exact value that this returns: the judge may have seeded or shaken it."""
        outer, self._memory.latest_unshadowed = self._memory.latest_unshadowed, None
        index = self._memory.node_of(real := real.detach(), self.place)
        self._memory.latest_unshadowed = outer
        node = self._memory.nodes[index]
        node.name = name
        if weight and is_float(real):
            node.origin, node.live = Origin.PARAMETER, True
        return Value(real, self._memory.exact(real), index)

    def number(self, real: Tensor) -> Value:
        """A scalar in the program. One like 0.5 is exact; any other is some number's rounding."""
        if real.is_complex() or (
            real.is_floating_point() and float(f"{real.item():.{_SHORT_DIGITS}g}") != real.item()
        ):
            return self.constant(real)
        return Value(real, widen(real), None)

    def terms(self, value: Value) -> Tensor:
        """The exact value as a long sum's operand. A perturbation imitates the sum's roundings."""
        perturber, exact = self._memory.perturber, value.exact
        if not (perturber and is_float(exact)):
            return exact
        perturbation, precision = perturber.perturbation, precision_of(value.real.dtype)
        if perturbation.as_if and perturbation.as_if[0] == precision:
            precision = perturbation.as_if[1]
        unit = precision.roundoff
        size = perturbation.rounding * unit / 2 or perturbation.float64 * 2 * FLOAT64.roundoff
        if not size:
            return exact
        seed = hash((perturbation.seed, len(self._memory.nodes), value.node or 0))
        draw = torch.randn(exact.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
        return exact + (exact * draw.to(exact.device) * size).nan_to_num(0.0, 0.0, 0.0)

    def decided(self) -> None:
        """An op has jumped on a float, so a near-tie may fall either way."""
        self._decisions.taken = True

    def opaque(self, op: str, place: Place, parents: Sequence[Value], real: Tensor) -> Value:
        """A result that has no float64 form. The shadow starts again from it."""
        real = real.clone(memory_format=torch.contiguous_format)
        cell = self._memory.start(real)
        self._memory.restart(real, UnshadowedOp(op, place, _nodes(parents)))
        return Value(real, self._memory.exact(real), cell.node)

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
        real, perturber = real.clone(memory_format=torch.contiguous_format), self._memory.perturber
        cell = self._memory.start(real)
        if is_float(real):
            if perturber and not moved:
                live = any(self._memory.nodes[parent].live for parent in _nodes(parents))
                # Whole numbers may be about to serve as indices.
                whole = exact.real == exact.real.round()
                exact = exact.where(whole, perturber.result(exact, real.dtype, live))
            cell.write(real, exact)
        origin = Origin.MOVED if moved else Origin.COMPUTED
        self._memory.written(real, op, origin, place, _nodes(parents), **details)
        return Value(real, self._memory.exact(real) if is_float(real) else exact, cell.node)

    def deliver(self, label: str, real: Tensor, value: Value | None, given: list[Value]) -> Tensor:
        """The tensor that the torch program gets: the runtime's real result, with its shadow."""
        if value is None or (is_float(real) and value.exact.shape != real.shape):
            return self.opaque(label, self.place, given, real).real
        made = None if value.node is None else self._memory.nodes[value.node]
        op, place = (made.op, made.place) if made else (label, self.place)
        # Integers have no shadow, so the program follows the exact ones.
        real = real if is_float(real) else value.exact.to(real.dtype)
        return self.step(op, place, [value], value.exact, real, moved=True, replayed=True).real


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
