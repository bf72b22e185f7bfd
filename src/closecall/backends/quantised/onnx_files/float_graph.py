"""The graph with its quantisation taken out, and files that ONNX Runtime can load."""

import contextlib
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from closecall.backends.quantised.onnx_files.index import Index, reads
from closecall.backends.quantised.onnx_files.sites import Site, like

QUANTISED_OP = re.compile(
    r".*[qQ]uantize.*|QLinear.*|Q[A-Z][a-z].*|(MatMul|Conv)Integer.*|MatMul(NBits|Bnb4|FpQ4).*"
)


def float_nodes(index: Index, sites: list[Site]) -> list[NodeProto]:
    """Those that the outputs need, in order. A quantised op that no site covers stays."""
    replaced = {site.output: list(_site_nodes(site)) for site in sites}
    needed, kept = set(index.outputs), []
    for original in reversed(index.proto.graph.node):
        for node in reversed(replaced.get(original.output[0], [original])):
            if needed.intersection(node.output):
                needed = needed.difference(node.output).union(reads(node))
                kept.append(node)
    return kept[::-1]


def _site_nodes(site: Site) -> Iterator[NodeProto]:
    yield from site.in_floats
    if site.outputs is None:
        return
    before = site.in_floats[-1].output[0] if site.in_floats else site.input or ""
    if site.limits is None:
        yield like(site.node, "Identity", [before], site.output)
    elif site.limits[1] is None:
        yield like(site.node, "Relu", [before], site.output)
    else:
        names = [f"{site.output} {end}" for end in ("low", "high")]
        for name, limit in zip(names, site.limits, strict=True):
            value = onnx.numpy_helper.from_array(np.array(limit, np.float32))
            yield onnx.helper.make_node("Constant", [], [name], value=value)
        yield like(site.node, "Clip", [before, *names], site.output)


@contextlib.contextmanager
def written(
    index: Index,
    nodes: Sequence[NodeProto],
    weights: Mapping[str, np.ndarray[Any, Any]],
    more_outputs: Iterable[str] = (),
) -> Iterator[Path]:
    """A model with these nodes, and with the stored values that they read."""
    source = index.proto
    model = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
    graph, stored = model.graph, {tensor.name: tensor for tensor in source.graph.initializer}
    model.functions.extend(source.functions)
    graph.node.extend(nodes)
    # Several nodes may stand for one, and ONNX Runtime wants their names to differ.
    uses = Counter[str]()
    for node in (node for node in graph.node if node.name):
        uses[node.name] += 1
        node.name += "'" * (uses[node.name] - 1)
    graph.input.extend(port for port in source.graph.input if port.name not in stored)
    graph.output.extend(source.graph.output)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in more_outputs)
    read = dict.fromkeys((*(name for node in nodes for name in reads(node)), *index.outputs))
    for name in (name for name in read if name in weights or name in stored):
        values = weights[name] if name in weights else index.data.array(stored[name])
        graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    with tempfile.TemporaryDirectory(prefix="closecall-") as folder:
        path = Path(folder, "model.onnx")
        # Apart from the graph, because protobuf cannot hold more than 2 GB.
        onnx.save_model(model, path, save_as_external_data=True, location="closecall-weights")
        del model, graph
        yield path
