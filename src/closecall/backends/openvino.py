"""An OpenVINO model on the CPU, with the runtime's default settings."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from closecall.backends.bridge import Runtime
from closecall.backends.files import FileKind
from closecall.backends.job import Job
from closecall.backends.runtime_side import RuntimeSide
from closecall.shadow import pytrees
from closecall.types.arrays import to_numpy, to_tensor
from closecall.types.errors import Error
from closecall.types.precision import BFLOAT16, FLOAT16, FLOAT32, Precision, coarsest
from closecall.types.steps import Intermediates, Tap
from closecall.types.trace import Side, State
from closecall.types.wording import count

FILE_KIND = FileKind("OpenVINO", (".xml",), needs=("openvino",), extra="openvino")

_TELEMETRY = "openvino_telemetry"
_FLOATS = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
# These only rearrange what an earlier op has made.
_MOVES = frozenset({"Parameter", "Result", "Reshape", "Transpose", "Squeeze", "Unsqueeze"})


class _OpenVino(Runtime):
    label = "OpenVINO"

    def __init__(self, path: Path) -> None:
        import openvino

        self._path, self._core = path, openvino.Core()
        try:
            self._model = self._core.read_model(path)
            self._compiled = self._core.compile_model(self._model, "CPU")
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise Error(
                f"OpenVINO cannot load {path}: {reason}. Save it again, with its .bin beside it."
            ) from error
        # It is bfloat16 or float16 on CPUs that have instructions for them.
        hint = self._compiled.get_property("INFERENCE_PRECISION_HINT")
        self._precision = _FLOATS.get(hint.get_type_name(), FLOAT32)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], weights: list[Tensor]) -> Any:
        """Keywords go to the inputs of their names, in whatever order they were given."""
        ports = self._model.inputs
        places = {name: index for index, port in enumerate(ports) for name in port.get_names()}
        ordered = dict(sorted(kwargs.items(), key=lambda item: places.get(item[0], len(ports))))
        leaves = pytrees.argument_leaves(args, ordered).values()
        if (given := sum(pytrees.as_tensor(leaf) is not None for leaf in leaves)) != len(ports):
            raise Error(f"{self._path.name} takes {count(len(ports), 'tensor')}, not {given}.")
        return super().call(args, ordered, weights)

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        return _run(self._compiled, inputs)

    def tapped_forward(
        self, inputs: list[Tensor], reference: State
    ) -> tuple[list[Tensor], Intermediates]:
        import openvino

        model = self._model.clone()
        taps, ports = self._plan(model)
        results = [*model.get_results(), *map(openvino.opset13.result, ports)]
        tapped = openvino.Model(results, model.get_sinks(), model.get_parameters())
        values = _run(self._core.compile_model(tapped, "CPU"), inputs)
        first = len(self._model.outputs)
        filled = [
            Tap(name, own, precision, sources)
            for (name, precision, sources), own in zip(taps, values[first:], strict=True)
        ]
        return values[:first], Intermediates(taps=filled)

    def _plan(self, model: Any) -> tuple[list[tuple[str, Precision, tuple[int, ...]]], list[Any]]:
        """The values to read. An op has the precision of the constants that reach it."""
        taps: list[tuple[str, Precision, tuple[int, ...]]] = []
        ports = []
        # By op: whether an input leads to it, the taps behind it, and the constants' precision.
        known: dict[str, tuple[bool, tuple[int, ...], Precision]] = {}
        for op in model.get_ordered_ops():
            kind = op.get_type_name()
            before = [known[port.get_node().get_name()] for port in op.input_values()]
            live = kind == "Parameter" or any(entry[0] for entry in before)
            sources = tuple(dict.fromkeys(tap for entry in before for tap in entry[1]))
            types = [port.get_element_type().get_type_name() for port in op.outputs()]
            own = [_FLOATS[name] for name in types if name in _FLOATS]
            precision = coarsest((self._precision, *own, *(entry[2] for entry in before)))
            if live and kind not in _MOVES and types and set(types) <= {"f32", "f16"}:
                first = len(taps)
                taps += [(op.get_friendly_name(), precision, sources)] * len(types)
                ports += op.outputs()
                sources, precision = tuple(range(first, len(taps))), coarsest(own)
            known[op.get_name()] = live, sources, precision
        return taps, ports


def _run(compiled: Any, inputs: list[Tensor]) -> list[Tensor]:
    # A request of its own, so that a stateful model starts afresh.
    request = compiled.create_infer_request()
    request.infer([to_numpy(tensor.contiguous()) for tensor in inputs])
    return [to_tensor(tensor.data) for tensor in request.output_tensors]


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if (path := FILE_KIND.path_of(given)) is None:
        return None
    # Importing OpenVINO reports to its makers, unless this package seems to be missing.
    hidden = _TELEMETRY not in sys.modules
    sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
    try:
        FILE_KIND.require(role)
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    return RuntimeSide(role, _OpenVino(path), job)
