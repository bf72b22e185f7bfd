"""How a runtime that has a float64 form enters its values in the trace of an observed run."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow.call import widen
from closecall.shadow.memory import UnshadowedOp
from closecall.shadow.observer import Observer
from closecall.types.graph import Origin, Place
from closecall.types.precision import FLOAT64, is_float, precision_of

# A scalar with at most this many digits was typed as it stands; a rounded one has more.
_SHORT_DIGITS = 4


class Value(NamedTuple):
    """A tensor inside a runtime, with its shadow."""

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
        self._audited = observer._request.check_kernels
        self.place, _ = observer.places.here(len(self._memory.nodes))

    @property
    def audits_next_step(self) -> bool:
        """Whether the judge wants `kernel_error` and `kernel_wrong` for the next `step`."""
        return len(self._memory.nodes) in self._audited

    def given(self, tensor: Tensor) -> Value:
        tensor = tensor.detach()
        node = self._memory.node_of(tensor, self.place)
        return Value(tensor, self._memory.exact(tensor), node)

    def constant(self, real: Tensor, name: str | None = None, *, weight: bool = False) -> Value:
        """Use the exact value that this returns: the judge may have replaced or perturbed it."""
        self._memory.provenance.declare_constant(real)
        index = self._memory.node_of(real := real.detach(), self.place)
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

    def unshadowed(self, op: str, place: Place, parents: Sequence[Value], real: Tensor) -> Value:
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
            return self.unshadowed(label, self.place, given, real).real
        made = None if value.node is None else self._memory.nodes[value.node]
        op, place = (made.op, made.place) if made else (label, self.place)
        # Integers have no shadow, so the program follows the exact ones.
        real = real if is_float(real) else value.exact.to(real.dtype)
        return self.step(op, place, [value], value.exact, real, moved=True, replayed=True).real
