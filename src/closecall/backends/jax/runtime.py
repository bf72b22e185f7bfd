"""A JAX function as a step in a torch program, with gradients for its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr
from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.jax.interpreter import Interpreter
from closecall.backends.jax.trees import Frame, is_array, is_inexact, stand_in, take_out, to_jax
from closecall.backends.recorder import Recorder, Value
from closecall.types.arrays import to_tensor
from closecall.types.finding import Phase
from closecall.types.graph import Place
from closecall.types.wording import dtype_name


class JaxRuntime(Runtime):
    label = "JAX"

    def __init__(self, role: str, function: Callable[..., Any]) -> None:
        self._role, self._function = role, function
        self._jaxprs: dict[object, ClosedJaxpr] = {}
        self._constants: dict[int, Any] = {}
        # The latest call's arguments and result, without their arrays.
        self._arguments = self._returned = Frame(None, [], [])
        self.notes: list[str] = []

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        self._arguments, tensors = take_out((args, kwargs), lambda leaf: isinstance(leaf, Tensor))
        results = self.apply(list(map(self._canonical, tensors)))
        return self._returned.filled(results)

    def _canonical(self, tensor: Tensor) -> Tensor:
        """JAX narrows 64-bit arguments in silence, unless x64 is on."""
        given = dtype_name(tensor.dtype)
        taken = jax.dtypes.canonicalize_dtype(np.dtype(given)).name
        if taken != given and tensor.is_floating_point():
            self._note(f"JAX's x64 flag is off, so the {self._role} computes in {taken}")
        return tensor.to("cpu", getattr(torch, taken))

    def _note(self, note: str) -> None:
        self.notes = list(dict.fromkeys((*self.notes, note)))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(map(to_tensor, self._forward(*map(to_jax, inputs))))

    def backward(self, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        gradients = self._backward(list(map(to_jax, inputs)), list(map(to_jax, cotangents)))
        return _for_floats(inputs, list(map(to_tensor, gradients)))

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        return self._exact("forward", lambda given: self._forward(*given), [inputs], recorder)

    def exact_backward(
        self, inputs: list[Value], cotangents: list[Value], recorder: Recorder
    ) -> list[Value | None] | None:
        gradients = self._exact("backward", self._backward, [inputs, cotangents], recorder)
        return None if gradients is None else _for_floats([v.real for v in inputs], gradients)

    def _forward(self, *arrays: Any) -> list[Any]:
        args, kwargs = self._arguments.filled(arrays)
        self._returned, results = take_out(self._function(*args, **kwargs), is_array)
        return results

    def _backward(self, arrays: list[Any], cotangents: list[Any]) -> list[Any]:
        """A gradient for each float among the arrays."""
        others, floats = take_out(arrays, lambda array: is_inexact(array.dtype))

        def differentiable(*floats: Any) -> list[Any]:
            return [r for r in self._forward(*others.filled(floats)) if is_inexact(r.dtype)]

        _, pull_back = jax.vjp(differentiable, *floats)
        # For complex numbers, torch's gradient is the conjugate of JAX's.
        seeds = [seed.conj() for seed in cotangents if is_inexact(seed.dtype)]
        return [gradient.conj() for gradient in pull_back(seeds)]

    def _exact(
        self, phase: Phase, function: Any, groups: list[list[Value]], recorder: Recorder
    ) -> list[Value] | None:
        types = [[(v.real.shape, dtype_name(v.real.dtype)) for v in group] for group in groups]
        try:
            if (key := (phase, repr(types))) not in self._jaxprs:
                shapes = [[stand_in(*pair) for pair in group] for group in types]
                # A fresh function, or JAX would answer from the trace of another layout.
                self._jaxprs[key] = jax.make_jaxpr(lambda *given: function(*given))(*shapes)
            interpreter = Interpreter(recorder, phase, self._constants)
            inputs = [value for group in groups for value in group]
            return interpreter.call(self._jaxprs[key], inputs, Place(phase))
        except MemoryError:
            raise
        except Exception as error:
            # It has just run for real, so it is only the tracing that fails.
            reason = type(error).__name__
            self._note(f"the JAX function has no float64 form: tracing it gave {reason}")
            return None


def _for_floats(inputs: Sequence[Tensor], gradients: Sequence[Any]) -> list[Any]:
    remaining = iter(gradients)
    return [next(remaining) if t.is_floating_point() or t.is_complex() else None for t in inputs]
