"""A worker's callable on arrays, as a torch module in this process."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from closecall.backends.bridge import call_runtime
from closecall.backends.job import Job
from closecall.backends.process.array_records import Abilities, Slot, filled
from closecall.backends.process.array_runtime import ArrayRuntime
from closecall.backends.torch.side import TorchSide
from closecall.shadow import pytrees
from closecall.types.arrays import to_tensor
from closecall.types.errors import Error
from closecall.types.trace import Capability, RunRequest, Trace
from closecall.workers.worker import Worker


class ArraySide:
    def __init__(self, role: str, worker: Worker, abilities: Abilities, job: Job) -> None:
        self.capabilities = Capability.TORCH
        if not abilities.vjp:
            self.capabilities &= ~Capability.GRADIENTS
        self._side = TorchSide(role, _module(worker, abilities), job)

    def run(self, request: RunRequest) -> Trace:
        trace = self._side.run(request)
        # The stand-in module's mode says nothing about the side's.
        trace.state = dataclasses.replace(trace.state, training={})
        return trace


def _module(worker: Worker, abilities: Abilities) -> nn.Module:
    def call(arguments: dict[Slot, Any]) -> Any:
        for slot, value in arguments.items():
            inside = () if isinstance(value, Tensor) else pytrees.leaves(value, "")
            if any(isinstance(leaf, Tensor) for _, leaf in inside):
                raise Error(
                    f'Argument {slot!r} has tensors inside. With arrays="numpy", '
                    "pass each tensor as an argument of its own."
                )
        runtime = ArrayRuntime(worker, abilities, arguments)
        outputs = call_runtime(runtime, [arguments[slot] for slot in runtime.slots])
        return filled(runtime.outline, outputs)

    return _Weights(call, abilities)


class _Weights(nn.Module):
    """Holding the side's weights here lets them be compared, differentiated and perturbed."""

    def __init__(self, call: Callable[[dict[Slot, Any]], Any], abilities: Abilities) -> None:
        super().__init__()
        self._call = call
        self._names = (*abilities.parameters, *abilities.buffers)
        for name, array in (abilities.parameters | abilities.buffers).items():
            tensor = to_tensor(array)
            try:
                owner, leaf = self._home(name)
                if name in abilities.buffers:
                    owner.register_buffer(leaf, tensor)
                else:
                    learns = abilities.vjp and tensor.is_floating_point()
                    owner.register_parameter(leaf, nn.Parameter(tensor, learns))
            except (KeyError, AttributeError) as error:
                raise Error(f"A weight cannot be called {name!r}. Rename it.") from error

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        weights = {name: getattr(*self._home(name)) for name in self._names}
        return self._call(dict([*enumerate(args), *weights.items(), *kwargs.items()]))

    def _home(self, name: str) -> tuple[nn.Module, str]:
        *path, leaf = name.split(".")
        owner: nn.Module = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        return owner, leaf
