"""An ONNX file as a runtime of the bridge."""

import collections
import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.onnx import feeds, quantised, sessions
from closecall.backends.onnx.external_data import save_with_weights
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.onnx.graph import read_model
from closecall.backends.onnx.machines import Shadowed, Stepwise
from closecall.backends.onnx.sessions import Kernels
from closecall.backends.onnx.values import rewritten, taps_of
from closecall.backends.onnx.walk import plain, walk
from closecall.backends.recorder import Recorder, Value
from closecall.types.errors import Error, SideError
from closecall.types.precision import FLOAT32, coarsest, precision_of
from closecall.types.steps import Intermediates
from closecall.types.trace import Capability, State

# ONNX Runtime's messages run to paragraphs.
_REASON_SHOWN = 120


class OnnxRuntime(Runtime):
    label = "ONNX Runtime"

    def __init__(self, file: OnnxFile) -> None:
        self.file, self.model = file, read_model(file.path)
        try:
            self._session = file.session or self._opened(file.path)
        except Exception as error:
            raise Error(
                f"ONNX Runtime cannot load {file.path}: {error}. "
                "Export it again, for an opset and dtypes that this runtime has on the CPU."
            ) from error
        self.ports = feeds.read_ports(file.path.name, self._session.get_inputs())
        feeds.read_ports(file.path.name, self._session.get_outputs())
        self.kernels, stored = Kernels(self.model), self.model.body.stored
        grids = quantised.grid_names(self.model.body)
        self.buffers = {name: tensor for name, tensor in stored.items() if name in grids}
        self.parameters = {
            name: tensor
            for name, tensor in stored.items()
            if tensor.is_floating_point() and tensor.numel() > 1 and name not in grids
        }
        # A session with other weights, and the folder that holds them.
        self._reloaded: Any = None
        self._cleanup = contextlib.ExitStack()
        self.notes: list[str] = []

    @property
    def capabilities(self) -> Capability:
        found = super().capabilities
        # A quantised graph has a test of its own, which knows what its steps may lose.
        if self.file.stepwise or self.buffers:
            return found & ~Capability.INTERMEDIATES
        return found | Capability.SHADOW_FIRST

    def _opened(self, path: Path) -> Any:
        file = self.file
        return sessions.open_session(path, file.level, file.passes_off, providers=file.providers)

    def bind(self, args: tuple[Any, ...], kwargs: Any) -> dict[str, Tensor]:
        bound, self.notes = feeds.bind(self.file.path.name, self.ports, args, kwargs)
        return bound

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        return self.named(self.apply(list(self.bind(args, kwargs).values())))

    def named(self, results: list[Tensor]) -> Any:
        if len(results) == 1:
            return results[0]
        if not self.model.named_outputs:
            return tuple(results)
        outputs: Any = collections.namedtuple("outputs", self.model.body.outputs, rename=True)  # type: ignore[misc]
        return outputs(*results)

    def load_weights(self, changed: Mapping[str, Tensor]) -> None:
        self._reloaded, file = None, self.file
        self._cleanup.close()
        if not changed or file.stepwise:
            return
        try:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="closecall-"))
            path = save_with_weights(file.path, changed, Path(folder))
            self._reloaded = self._opened(path)
        except Exception as error:
            self._cleanup.close()
            raise SideError(f"{file.path.name} cannot run with other weights: {error}") from error

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        file, session = self.file, self._reloaded or self._session
        if file.stepwise:
            machine = Stepwise(self.kernels, file.in_float64)
            return [
                v.real.clone() for v in walk(machine, self.model.body, list(map(plain, inputs)))
            ]
        names = (port.name for port in self.ports)
        return sessions.run_session(session, dict(zip(names, inputs, strict=True)))

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        feeds = {port.name: tensor for port, tensor in zip(self.ports, inputs, strict=True)}
        try:
            graph = rewritten(self.file, feeds)
        except MemoryError:
            raise
        except Exception as error:
            raise SideError(f"The values in {self.file.path.name} cannot be read.") from error
        least = coarsest((FLOAT32, *(precision_of(t.dtype) for t in self.parameters.values())))
        outputs = [graph.values[port.name] for port in self._session.get_outputs()]
        return outputs, Intermediates(taps=taps_of(graph, least))

    def exact_forward(self, inputs: list[Value], recorder: Recorder) -> list[Value] | None:
        try:
            return walk(Shadowed(self.kernels, recorder, self.buffers), self.model.body, inputs)
        except MemoryError:
            raise
        except Exception as error:
            # The whole graph has run, so this is about a value that cannot leave the runtime.
            reason = f"{type(error).__name__}: {str(error)[:_REASON_SHOWN]}"
            self.notes.append(f"{self.file.path.name} cannot be run node by node ({reason})")
            return None
