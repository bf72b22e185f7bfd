"""A callable with an `intermediates` method, such as a wrapper around an inference engine."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.shadow import pytrees
from closecall.types.errors import Error
from closecall.types.steps import Intermediates, Tap
from closecall.types.trace import Capability, RunRequest, Trace


class TappedSide:
    capabilities = TorchSide.capabilities | Capability.INTERMEDIATES

    def __init__(self, role: str, given: Any, job: Job) -> None:
        self._side, self._taps = TorchSide(role, given, job), list[Tap]()

        def read(*args: Any, **kwargs: Any) -> int:
            self._taps = _as_taps(role, given.intermediates(*args, **kwargs))
            return len(self._taps)

        # A side of its own, so that this call too starts from the same state, inputs and seed.
        self._reader = TorchSide(role, read, dataclasses.replace(job, loss=None, select=None))

    def run(self, request: RunRequest) -> Trace:
        trace = self._side.run(request)
        if request.intermediates is not None:
            self._reader.run(RunRequest(backward=False))
            trace.intermediates = Intermediates(taps=self._taps)
        return trace


def _as_taps(role: str, returned: object) -> list[Tap]:
    if not isinstance(returned, Mapping):
        raise Error(f"The {role}'s intermediates must return a dict of arrays by name.")
    taps = []
    for name, entry in returned.items():
        value = entry.get("value") if isinstance(entry, Mapping) else entry
        if (tensor := pytrees.as_tensor(value)) is None:
            raise Error(
                f"The {role}'s intermediate {name} is a {type(value).__name__}. "
                "Give a tensor or a NumPy array."
            )
        taps.append(Tap(str(name), tensor.detach().to(torch.device("cpu"), copy=True)))
    return taps
