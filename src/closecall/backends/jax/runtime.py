"""A JAX function as a runtime of the bridge, with gradients for its arguments and weights."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.extend.core import ClosedJaxpr
from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.jax.modules import Weights, find_models, without_side_effects
from closecall.backends.jax.sharding import ShardingInterpreter
from closecall.backends.jax.trees import Frame, is_array, is_inexact, stand_in, take_out, to_jax
from closecall.backends.job import Job
from closecall.backends.recorder import Recorder, Value
from closecall.types.arrays import to_tensor
from closecall.types.bits import same_bits
from closecall.types.finding import Phase
from closecall.types.graph import Place
from closecall.types.wording import dtype_name


class JaxRuntime(Runtime):
    label = "JAX"
    takes_weights = True

    def __init__(self, role: str, function: Callable[..., Any], job: Job) -> None:
        self._role, self._function = role, without_side_effects(function)
        self._jaxprs: dict[object, ClosedJaxpr] = {}
        self._constants: dict[int, Any] = {}
        # The latest call's arguments and result, without their arrays.
        self._arguments = self._returned = Frame(None, [], [])
        self.notes: list[str] = []
        self._weights = self._used_weights(find_models(function), job)
        self.parameters = {name: to_tensor(array) for name, array in self._weights.items()}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        results = self.apply([*self._inputs(args, kwargs), *weights])
        return self._returned.filled(results)

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        self._arguments, tensors = take_out((args, kwargs), lambda leaf: isinstance(leaf, Tensor))
        return list(map(self._canonical, tensors))

    def _used_weights(self, models: list[tuple[str, Weights]], job: Job) -> Weights:
        """Code that can reach several models is charged only with those that it reads."""
        if not models:
            return {}
        try:
            traced = self._inlined(list(map(to_jax, self._inputs(job.args, dict(job.kwargs)))))
        except Exception as error:
            reason = type(error).__name__
            self._note(f"the {self._role}'s weights get no gradients: tracing it gave {reason}")
            return {}
        read = set(map(id, traced.consts))
        models = [(name, held) for name, held in models if read & set(map(id, held.values()))]
        named: dict[int, tuple[str, Any]] = {}
        for name, held in models:
            for path, array in held.items():
                named.setdefault(id(array), (path if len(models) == 1 else f"{name}.{path}", array))
        return {name: array for name, array in named.values() if array.ndim or id(array) in read}

    def _inlined(self, arrays: Sequence[Any]) -> ClosedJaxpr:
        """With `jit` off, every array that the function closes over is a constant of one jaxpr."""
        key = "inlined", repr([(array.shape, array.dtype) for array in arrays])
        if key not in self._jaxprs:
            shapes = [stand_in(array.shape, array.dtype) for array in arrays]
            with jax.disable_jit():
                self._jaxprs[key] = jax.make_jaxpr(lambda *given: self._as_is(*given))(*shapes)
        return self._jaxprs[key]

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
        arrays, count = list(map(to_jax, inputs)), len(inputs) - len(self._weights)
        stored = map(to_tensor, self._weights.values())
        unchanged = all(map(same_bits, inputs[count:], stored))
        results = self._as_is(*arrays[:count]) if unchanged else self._forward(*arrays)
        return list(map(to_tensor, results))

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
        """The function of its arguments and its weights."""
        if not self._weights:
            return self._as_is(*arrays)
        count = len(arrays) - len(self._weights)
        traced = self._inlined(arrays[:count])
        given = dict(zip(map(id, self._weights.values()), arrays[count:], strict=True))
        consts = [given.get(id(const), const) for const in traced.consts]
        return list(jax.core.eval_jaxpr(traced.jaxpr, consts, *arrays[:count]))

    def _as_is(self, *arrays: Any) -> list[Any]:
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
        upstream = [array.conj() for array in cotangents if is_inexact(array.dtype)]
        return [gradient.conj() for gradient in pull_back(upstream)]

    def _exact(
        self, phase: Phase, function: Any, groups: list[list[Value]], recorder: Recorder
    ) -> list[Value] | None:
        types = [[(v.real.shape, dtype_name(v.real.dtype)) for v in group] for group in groups]
        try:
            if (key := (phase, repr(types))) not in self._jaxprs:
                shapes = [[stand_in(*pair) for pair in group] for group in types]
                # A fresh function, or JAX would answer from the trace of another layout.
                self._jaxprs[key] = jax.make_jaxpr(lambda *given: function(*given))(*shapes)
            interpreter = ShardingInterpreter(recorder, phase, self._constants)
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
