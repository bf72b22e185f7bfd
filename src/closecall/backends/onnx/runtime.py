"""An ONNX file as a runtime of the bridge."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.onnx import feeds, sessions
from closecall.backends.onnx.audit import Auditor
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.onnx.graph import read_model
from closecall.backends.onnx.machines import Shadowed, Stepwise
from closecall.backends.onnx.walk import plain, walk
from closecall.backends.recorder import Recorder, Value
from closecall.types.errors import Error

# ONNX Runtime's messages run to paragraphs.
_REASON_SHOWN = 120


class OnnxRuntime(Runtime):
    label = "ONNX Runtime"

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
        self.parameters = {
            name: tensor
            for name, tensor in self.model.body.stored.items()
            if tensor.is_floating_point() and tensor.numel() > 1
        }
        self._reloaded: Any = None
        self.notes: list[str] = []

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> dict[str, Tensor]:
        bound, self.notes = feeds.bind(self.file.path.name, self.ports, args, kwargs)
        return bound

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        results = self.apply(list(self.bind(args, kwargs).values()))
        if len(results) == 1:
            return results[0]
        if not self.model.named_outputs:
            return tuple(results)
        outputs: Any = collections.namedtuple("outputs", self.model.body.outputs, rename=True)  # type: ignore[misc]
        return outputs(*results)

    def load_weights(self, changed: Mapping[str, Tensor]) -> None:
        self._reloaded, file = None, self.file
        if changed and not file.stepwise:
            proto = sessions.with_weights(file.path, changed)
            self._reloaded = sessions.open_session(proto, file.level, file.passes_off)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        file, session = self.file, self._reloaded or self._session
        if file.stepwise:
            machine = Stepwise(self.auditor, file.repaired)
            return [
                v.real.clone() for v in walk(machine, self.model.body, list(map(plain, inputs)))
            ]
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
