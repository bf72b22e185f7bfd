"""An ONNX file as a module, so that it is run and judged as any other side is."""

import collections
import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from closecall.backends.bridge import Recorder, Value, call_runtime
from closecall.backends.job import Job
from closecall.backends.onnx import feeds, sessions
from closecall.backends.onnx.audit import Auditor
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.onnx.graph import read_model
from closecall.backends.onnx.machines import Shadowed, Stepwise
from closecall.backends.onnx.walk import plain, walk
from closecall.backends.torch.side import TorchSide
from closecall.types.errors import Error
from closecall.types.trace import Capability, RunRequest, Trace

# ONNX Runtime's messages run to paragraphs.
_REASON_SHOWN = 120


class OnnxRuntime:
    label = "ONNX Runtime"
    differentiable = False

    def __init__(self, file: OnnxFile) -> None:
        self.file, self.model = file, read_model(file.path)
        try:
            self._session = sessions.open_session(file.path, file.level, file.passes_off)
        except Exception as error:
            raise Error(
                f"ONNX Runtime cannot load {file.path}: {error}. "
                "Export it again, for an opset and dtypes that this runtime has on the CPU."
            ) from error
        self.ports = feeds.read_ports(file.path.name, self._session.get_inputs())
        feeds.read_ports(file.path.name, self._session.get_outputs())
        self.auditor = Auditor(self.model)
        self.weights = {
            name: tensor
            for name, tensor in self.model.body.stored.items()
            if tensor.is_floating_point() and tensor.numel() > 1
        }
        # A probe may have changed the weights, and the session has its own copy of them.
        self.probed = False
        self.notes: list[str] = []

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> dict[str, Tensor]:
        bound, self.notes = feeds.bind(self.file.path.name, self.ports, args, kwargs)
        return bound

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        file, session = self.file, self._session
        if file.stepwise:
            machine = Stepwise(self.auditor, file.repaired)
            return [
                v.real.clone() for v in walk(machine, self.model.body, list(map(plain, inputs)))
            ]
        if self.probed:
            proto = sessions.with_weights(file.path, self.weights)
            session = sessions.open_session(proto, file.level, file.passes_off)
        names = (port.name for port in self.ports)
        return sessions.run_session(session, dict(zip(names, inputs, strict=True)))

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        try:
            return walk(
                Shadowed(self.auditor, self.model.opsets, recorder), self.model.body, inputs
            )
        except MemoryError:
            raise
        except Exception as error:
            # The whole graph has run, so this is about a value that cannot leave the runtime.
            reason = f"{type(error).__name__}: {str(error)[:_REASON_SHOWN]}"
            self.notes.append(f"{self.file.path.name} cannot be run node by node ({reason})")
            return None

    def backward(self, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor | None]:
        raise NotImplementedError

    def exact_backward(
        self, inputs: list[Value], cotangents: list[Value], recorder: Recorder
    ) -> None:
        raise NotImplementedError


class _Graph(nn.Module):
    """Holds the weights as parameters, which pairs them with the other side's."""

    def __init__(self, runtime: OnnxRuntime) -> None:
        super().__init__()
        # Behind a callable, the runtime's caches are not taken for state of the module.
        self._call = functools.partial(_call, runtime)
        for name, tensor in runtime.weights.items():
            # Their names have dots, which `register_parameter` refuses.
            self._parameters[name] = nn.Parameter(tensor, requires_grad=False)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)


def _call(runtime: OnnxRuntime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        results = call_runtime(runtime, list(runtime.bind(args, kwargs).values()))
    if len(results) == 1:
        return results[0]
    if not runtime.model.named_outputs:
        return tuple(results)
    outputs: Any = collections.namedtuple("outputs", runtime.model.body.outputs, rename=True)  # type: ignore[misc]
    return outputs(*results)


class OnnxSide:
    capabilities = Capability.EXACT_VALUES | Capability.RERUNS

    def __init__(self, role: str, file: OnnxFile, job: Job) -> None:
        self._runtime = OnnxRuntime(file)
        self._side = TorchSide(role, _Graph(self._runtime), job)

    def run(self, request: RunRequest) -> Trace:
        self._runtime.probed = bool(
            request.input_perturbation and request.input_perturbation.weights
        )
        trace = self._side.run(request)
        # A graph is in no mode that could be set beside the other side's.
        trace.state = dataclasses.replace(trace.state, training={})
        trace.notes += self._runtime.notes
        return trace
