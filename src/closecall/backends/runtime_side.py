"""The side around any `Runtime`. It is run and judged as a torch module is."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.bridge import Runtime
from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.shadow import private
from closecall.types.precision import is_float
from closecall.types.trace import Capability, RunRequest, Trace


class RuntimeSide:
    def __init__(self, role: str, runtime: Runtime, job: Job) -> None:
        self.capabilities, self._runtime = runtime.capabilities, runtime
        trains = runtime.takes_weights and Capability.GRADIENTS in self.capabilities
        # A module holds the weights, so that they are compared and restored as any others are.
        # Their names may have dots, which `register_parameter` refuses.
        holder = nn.Module()
        for name, tensor in runtime.parameters.items():
            holder._parameters[name] = nn.Parameter(tensor, trains and is_float(tensor))
        holder._buffers.update(runtime.buffers)
        self._weights: dict[str, Tensor] = {**dict(holder.named_parameters()), **runtime.buffers}
        self._versions = {name: private.version(t) for name, t in self._weights.items()}
        self._may_perturb = False
        self._side = TorchSide(role, self._call, with_tensors(job), roots={"": holder})

    def run(self, request: RunRequest) -> Trace:
        self._may_perturb = bool(request.input_perturbation and request.input_perturbation.weights)
        self._runtime.tapping = request.intermediates
        trace = self._side.run(request)
        trace.intermediates, self._runtime.tapped = self._runtime.tapped, None
        # The holder's training mode says nothing about the runtime.
        trace.state = dataclasses.replace(trace.state, training={})
        trace.notes += self._runtime.notes
        return trace

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        runtime = self._runtime
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and Capability.GRADIENTS in self.capabilities
        ):
            if runtime.takes_weights:
                return runtime.call(args, kwargs, list(self._weights.values()))
            if not (perturbed := self._perturbed()):
                return runtime.call(args, kwargs, [])
            with private.unwatched():
                runtime.load_weights(perturbed)
            try:
                return runtime.call(args, kwargs, [])
            finally:
                runtime.load_weights({})

    def _perturbed(self) -> dict[str, Tensor]:
        """The weights that the judge has changed for this run. Inference mode counts no writes."""
        return {
            name: tensor
            for name, tensor in self._weights.items()
            if self._may_perturb
            and (self._versions[name] is None or private.version(tensor) != self._versions[name])
        }
