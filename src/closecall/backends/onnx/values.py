"""The real values inside a graph, as ONNX Runtime computes them once it has rewritten it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
from torch import Tensor

from closecall.backends.onnx.file import Level, OnnxFile
from closecall.backends.onnx.sessions import open_session, run_session
from closecall.types.precision import Precision, coarsest, precision_of
from closecall.types.steps import Tap


class Rewritten(NamedTuple):
    # In the order in which they can run.
    nodes: list[onnx.NodeProto]
    values: dict[str, Tensor]

    @property
    def ops(self) -> dict[str, str]:
        """By the name of each value: the op that makes it."""
        return {name: node.op_type for node in self.nodes for name in node.output if name}


def rewritten(file: OnnxFile, feeds: Mapping[str, Tensor]) -> Rewritten:
    """An output stops the fusions around it, so values are made outputs after the rewriting."""
    with tempfile.TemporaryDirectory(prefix="closecall-") as folder:
        path, providers = Path(folder, "rewritten.onnx"), file.providers
        try:
            open_session(file.path, file.level, file.passes_off, providers=providers, save_to=path)
        except Exception:
            # A provider that compiles the graph cannot save it. It gets the graph as it was.
            open_session(file.path, Level.NONE, save_to=path)
        model = onnx.load_model(path, load_external_data=False)
        made = {name for node in model.graph.node for name in node.output if name}
        hidden = made - {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(hidden))
        path.write_bytes(model.SerializeToString())
        session = open_session(path, Level.NONE, providers=providers)
        named = zip(session.get_outputs(), run_session(session, feeds), strict=True)
        values = {port.name: result for port, result in named if isinstance(result, Tensor)}
    return Rewritten(list(model.graph.node), values)


def taps_of(graph: Rewritten, least: Precision) -> list[Tap]:
    """`least` is the precision of the weights, whose casts the rewriting has folded away."""
    taps: list[Tap] = []
    # By a value's name: the taps that it comes from.
    origins: dict[str, tuple[int, ...]] = {}
    for node in graph.nodes:
        inputs = tuple(dict.fromkeys(tap for name in node.input for tap in origins.get(name, ())))
        for name in node.output:
            origins[name] = inputs
            if (values := graph.values.get(name)) is not None and values.is_floating_point():
                origins[name] = (len(taps),)
                precision = coarsest((least, precision_of(values.dtype)))
                taps.append(Tap(f"{name} ({node.op_type})", values, precision, inputs))
    return taps
