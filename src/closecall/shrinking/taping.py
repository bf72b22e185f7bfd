"""A torch side whose run is put on tape."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.backends.torch.side import TorchSide
from closecall.shadow import private
from closecall.shadow.escapes import noticing_escapes, uncompiled
from closecall.shadow.observer import Observer
from closecall.shadow.tape import Recorder, Tape
from closecall.shadow.triton import Kernels
from closecall.shrinking import launches
from closecall.types.trace import Key, RunRequest, Trace


class Taped(NamedTuple):
    tape: Tape
    trace: Trace
    # The value on the tape that each result is.
    results: dict[Key, int]


def _source_name(module: str) -> str:
    """A module's name without the level that torch.compile adds."""
    return ".".join(part for part in module.split(".") if part != "_orig_mod")


def _uncopied(tape: Tape, value: int) -> int:
    """A trace holds copies of the results, and those are no part of the side's program."""
    copies = torch.ops.aten.clone.default, torch.ops.aten.detach.default
    while (index := tape.values[value].step) is not None and tape.steps[index].op in copies:
        value = tape.steps[index].operands()[0]
    return value


class TapedSide(TorchSide):
    """Compiled code runs from its source, as it does under the shadow."""

    _recording: contextlib.ExitStack | None = None

    def tape(self, request: RunRequest) -> Taped:
        self._recording = contextlib.ExitStack()
        try:
            trace = self.run(request)
        finally:
            self._recording = None
        tape, value_of = self._recorder.tape, self._recorder.value_of
        results = {key: _uncopied(tape, value_of(got.real)) for key, got in trace.results.items()}
        return Taped(tape, trace, results)

    def _call(self, request: RunRequest) -> Trace:
        with self._recording or contextlib.nullcontext():
            return super()._call(request)

    def _kernels(self, request: RunRequest, observer: Observer | None) -> Kernels:
        kernels = super()._kernels(request, observer)
        kernels.as_op = launches.as_op
        return kernels

    def _observer(self, request: RunRequest, inputs: Mapping[str, Tensor]) -> None:
        """The inputs are copied by now, so their copying stays off the tape."""
        if self._recording is None:
            return
        modules = {id(m): _source_name(name) for name, m in reversed(self._holdings.modules())}
        named = {**inputs, **self._state.tensors, **self._holdings.attribute_tensors()}
        self._recorder = recorder = Recorder(named, modules)
        private.admit_higher_order_ops(Recorder)
        self._recording.enter_context(uncompiled())
        self._recording.enter_context(noticing_escapes(recorder, recorder))
        self._recording.enter_context(recorder)
