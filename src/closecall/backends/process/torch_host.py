"""In the worker: a torch side, which is watched there just as it would be here."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

# A worker without torch must fail here, where the error can say so.
import torch  # noqa: F401

from closecall.backends.job import Job
from closecall.backends.registry import open_side
from closecall.types.trace import Capability, RunRequest, Side, State, Trace


class Host:
    def __init__(
        self,
        role: str,
        side: object,
        job: Job,
        loss: Callable[[Any], Any] | None,
        select: Callable[[Any], Any] | None,
    ) -> None:
        # The side lasts as long as the worker does.
        self._open = contextlib.ExitStack()
        self._side = self._build(role, side, dataclasses.replace(job, loss=loss, select=select))
        self._sent: State | None = None

    def _build(self, role: str, side: object, job: Job) -> Side:
        return self._open.enter_context(open_side(role, side, job))

    def describe(self) -> Capability:
        return self._side.capabilities & ~Capability.SHARING

    def run(self, request: RunRequest) -> tuple[Trace, bool]:
        """The trace, and whether its state is left out because it is the one last sent."""
        trace = self._side.run(request)
        if self._sent is not None and _identity(self._sent) == _identity(trace.state):
            return dataclasses.replace(trace, state=State()), True
        self._sent = trace.state
        return trace, False


def _identity(state: State) -> tuple[object, ...]:
    tensors = [(name, id(tensor)) for name, tensor in state.tensors.items()]
    return tensors, state.parameters, state.ties, state.training
