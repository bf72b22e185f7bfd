"""An MXNet 1.9 symbol as a side on NumPy arrays. This runs in the worker, and needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from closecall.backends.mxnet.graph import Graph, in_evaluation_mode
from closecall.backends.mxnet.rules import RULES, has_float64_form
from closecall.backends.process.array_records import Slot
from closecall.types.errors import Error
from closecall.types.wording import some
from closecall.workers.packing import Array

_GRAD_REQS = ("write", "add", "null")


class MXNetSide:
    """What a factory returns for `Process(..., arrays="numpy")` to run a symbol.

        def build():
            x, w = mx.sym.var("x"), mx.sym.var("w")
            return closecall.MXNetSide(mx.sym.dot(x, w), ["x", "w"])

    Args:
        symbol: The graph. It runs in evaluation mode, with gradients.
        inputs: The variables that the positional arguments fill, in order.
        weights: Values of the other variables, auxiliary states included, by name.
        grad_req: As for `Symbol.bind`: "write", "add" or "null", or a dict of them by variable.
        context: Where it runs; MXNet's current context by default.
    """

    __name__ = "MXNet"

    def __init__(
        self,
        symbol: Any,
        inputs: Sequence[str] = (),
        *,
        weights: Mapping[str, Any] | None = None,
        grad_req: str | Mapping[str, str] = "write",
        context: Any = None,
    ) -> None:
        if not isinstance(symbol, mx.sym.Symbol):
            raise Error(
                f"symbol is a {type(symbol).__name__}. For a Gluon block, pass "
                'block(mx.sym.var("x")), and block.collect_params() as weights.'
            )
        self._symbol, self._inputs = in_evaluation_mode(symbol), list(inputs)
        self._context = context or mx.current_context()
        self._graph, variables = Graph(self._symbol), symbol.list_inputs()
        if not isinstance(grad_req, Mapping):
            grad_req = dict.fromkeys(symbol.list_arguments(), grad_req)
        if unknown := [name for name in (*inputs, *grad_req) if name not in variables]:
            raise Error(f"The symbol has no variable {some(unknown)}. It has: {some(variables)}.")
        if any(request not in _GRAD_REQS for request in grad_req.values()):
            raise Error(f"grad_req is {dict(grad_req)}. Choose from: {', '.join(_GRAD_REQS)}.")
        self._grad_req = {name: req for name, req in grad_req.items() if req != "null"}
        held = {name: _as_numpy(w) for name, w in (weights or {}).items() if name in variables}
        self.parameters = {name: w for name, w in held.items() if name in self._grad_req}
        self.buffers = {name: w for name, w in held.items() if name not in self._grad_req}
        if self._grad_req:
            self.vjp = self._vjp

    def __call__(self, /, *args: Array, **kwargs: Array) -> Any:
        variables, _ = self._variables(args, kwargs)
        outputs = [output.asnumpy() for output in self._outputs(variables)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def intermediates(self, /, *args: Array, **kwargs: Array) -> dict[str, Any]:
        variables, slots = self._variables(args, kwargs)
        return dict(self._graph.intermediates(self._values(variables), slots))

    def exact(self) -> "MXNetSide":
        if lacking := {str(n.op) for n in self._graph.nodes if not has_float64_form(n)}:
            raise NotImplementedError(some(sorted(lacking)))
        return _InFloat64(
            self._symbol, self._inputs, grad_req=self._grad_req, context=self._context
        )

    def _vjp(self, cotangent: Any, /, *args: Array, **kwargs: Array) -> dict[Slot, Array]:
        variables, slots = self._variables(args, kwargs)
        listed = cotangent if isinstance(cotangent, tuple) else (cotangent,)
        gradients = self._gradients(variables, [self._on_device(array) for array in listed])
        return {slots[name]: gradient.asnumpy() for name, gradient in gradients.items()}

    def _outputs(self, variables: dict[str, Any]) -> Any:
        return self._forward(variables).outputs

    def _gradients(self, variables: dict[str, Any], cotangents: list[Any]) -> dict[str, Any]:
        executor = self._forward(variables)
        executor.backward(cotangents)
        return {name: executor.grad_dict[name] for name in self._wanted(variables)}

    def _values(self, variables: dict[str, Any]) -> dict[tuple[int, int], Any]:
        with self._context:
            return self._graph.evaluate(variables, {})

    def _forward(self, variables: dict[str, Any]) -> Any:
        """Always bound with `grad_req`, on which the choice of kernel depends."""
        wanted = self._wanted(variables)
        executor = self._symbol.bind(
            self._context,
            {name: variables[name] for name in self._symbol.list_arguments()},
            args_grad={name: mx.nd.zeros_like(variables[name]) for name in wanted} or None,
            grad_req={name: self._grad_req[name] for name in wanted},
            aux_states={name: variables[name] for name in self._symbol.list_auxiliary_states()},
        )
        executor.forward(is_train=bool(wanted))
        return executor

    def _wanted(self, variables: dict[str, Any]) -> list[str]:
        return [name for name in self._grad_req if np.dtype(variables[name].dtype).kind == "f"]

    def _variables(
        self, args: tuple[Array, ...], kwargs: dict[str, Array]
    ) -> tuple[dict[str, Any], dict[str, Slot]]:
        """Each variable's value, and the position or keyword under which it came."""
        if len(args) > len(self._inputs):
            raise Error(f"MXNetSide got {len(args)} arguments, and its inputs are {self._inputs}.")
        given = (
            self.parameters | self.buffers | kwargs | dict(zip(self._inputs, args, strict=False))
        )
        if missing := [name for name in self._symbol.list_inputs() if name not in given]:
            raise Error(f"MXNetSide has no value for {some(missing)}. Add it to inputs or weights.")
        slots: dict[str, Slot] = {name: name for name in given}
        slots.update(zip(self._inputs, range(len(args)), strict=False))
        return {name: self._on_device(value) for name, value in given.items()}, slots

    def _on_device(self, array: Array) -> Any:
        array = np.ascontiguousarray(array)
        return mx.nd.array(array, self._context, array.dtype)


class _InFloat64(MXNetSide):
    """Node by node, so that it shares none of the executor's graph passes."""

    def _values(self, variables: dict[str, Any]) -> dict[tuple[int, int], Any]:
        with self._context:
            return self._graph.evaluate(variables, RULES)

    def _outputs(self, variables: dict[str, Any]) -> Any:
        values = self._values(variables)
        return [values[head] for head in self._graph.heads]

    def _gradients(self, variables: dict[str, Any], cotangents: list[Any]) -> dict[str, Any]:
        wanted = self._wanted(variables)
        for name in wanted:
            variables[name].attach_grad()
        with mx.autograd.record():
            outputs = self._outputs(variables)
        mx.autograd.backward(outputs, cotangents)
        return {name: variables[name].grad for name in wanted}


def _as_numpy(weight: Any) -> Array:
    if isinstance(weight, mx.gluon.Parameter):
        weight = weight.data()
    return np.asarray(weight.asnumpy() if isinstance(weight, mx.nd.NDArray) else weight)
