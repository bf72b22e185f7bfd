"""ONNX Runtime sessions: for a whole graph, and for one node at a time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from closecall.backends.onnx.file import Level, Providers
from closecall.backends.onnx.graph import Model, Step
from closecall.types.arrays import to_numpy, to_tensor
from closecall.types.wording import dtype_name

# A tensor, a sequence of them, or an optional input that is left out.
Operand = Tensor | list[Tensor] | None

CPU = "CPUExecutionProvider"
LEVELS = {
    Level.NONE: onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
    Level.BASIC: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    Level.EXTENDED: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    Level.ALL: onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
# Every error is raised as well, and would be printed twice.
_LOG_ONLY_FATAL = 4


def open_session(
    model: Path | onnx.ModelProto,
    level: Level,
    passes_off: Sequence[str] = (),
    *,
    providers: Providers | None = None,
    threads: int | None = None,
    save_to: Path | None = None,
) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = LEVELS[level]
    options.log_severity_level = _LOG_ONLY_FATAL
    options.intra_op_num_threads = threads or torch.get_num_threads()
    # Idle sessions must leave their cores and memory to the other side.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_cpu_mem_arena = False
    if save_to:
        options.optimized_model_filepath = str(save_to)
        # Apart from the model, which protobuf limits to 2 GB.
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, f"{save_to.name}.data")
    return onnxruntime.InferenceSession(
        str(model) if isinstance(model, Path) else model.SerializeToString(),
        options,
        providers=list(providers or [CPU]),
        disabled_optimizers=set(passes_off),
    )


def run_session(session: Any, feeds: Mapping[str, Operand]) -> list[Any]:
    results = session.run(None, {name: _arrays(value) for name, value in feeds.items()})
    return [list(map(to_tensor, r)) if isinstance(r, list) else to_tensor(r) for r in results]


class Kernels:
    """ONNX Runtime's kernel for each node. Nodes that differ only in name share a session."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._sessions: dict[bytes, Any] = {}

    def run(self, step: Step, operands: Sequence[Operand]) -> list[Any]:
        """A result for each output that the node names."""
        node = onnx.helper.make_node(
            step.proto.op_type,
            [name and f"input {index}" for index, name in enumerate(step.proto.input)],
            [name and f"output {index}" for index, name in enumerate(step.proto.output)],
            domain=step.proto.domain,
        )
        node.attribute.extend(step.proto.attribute)
        names = (*node.input, *step.inputs[len(node.input) :])
        feeds = {name: value for name, value in zip(names, operands, strict=True) if name}
        inputs = [onnx.helper.make_value_info(name, _type(value)) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        proto = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", inputs, outputs),
            ir_version=self._model.ir_version,
            opset_imports=[onnx.helper.make_opsetid(*pair) for pair in self._model.opsets.items()],
        )
        if (key := proto.SerializeToString()) not in self._sessions:
            # A pool of threads for each of a hundred sessions would cost more than it saves.
            self._sessions[key] = open_session(proto, Level.NONE, threads=1)
        return run_session(self._sessions[key], feeds)


def _arrays(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_arrays, value))
    return np.require(to_numpy(value), requirements="C")


def _type(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(_type(value[0]))
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype_name(value.dtype)))
    return onnx.helper.make_tensor_type_proto(element, None)
