"""The initialisers and constants of an ONNX model."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from closecall.checkpoints.readers.contents import Contents, Unreadable
from closecall.checkpoints.readers.raw import beside, dtype_named, elements, map_file, span
from closecall.checkpoints.readers.source import Format, Source, optional_import
from closecall.types.arrays import from_numpy


def _matches(source: Source) -> bool:
    """An ONNX model opens with its first protobuf field, a small version number."""
    return source.head[:1] == b"\x08" and b"\x01" <= source.head[1:2] < b"\x20"


def _read(source: Source) -> Contents:
    onnx = optional_import("onnx", "onnx")
    try:
        model = onnx.load_model_from_string(bytes(source.data))
    except Exception as error:
        raise Unreadable(
            f"it starts like an ONNX model, but is truncated or something else ({error})"
        ) from None
    # Protobuf accepts a file that is cut between two fields, and this one follows the graph.
    if not model.opset_import:
        raise Unreadable("it starts like an ONNX model, but is truncated: it names no opset")
    contents = Contents(rewritten=True, graph=_graph_digest(model))
    files: dict[Path, memoryview] = {}

    def add(name: str, proto: Any, listed: bool) -> None:
        if proto.data_type == onnx.TensorProto.STRING:
            contents.values[name,] = list(proto.string_data)
        elif onnx.external_data_helper.uses_external_data(proto):
            contents.add((name,), _external(proto, source.path, files), listed=listed)
        else:
            contents.add((name,), _inline(proto), listed=listed)

    for prefix, graph in _graphs(model.graph, ""):
        for proto in graph.initializer:
            add(prefix + proto.name, proto, True)
        for sparse in graph.sparse_initializer:
            add(f"{prefix}{sparse.values.name}.values", sparse.values, True)
            add(f"{prefix}{sparse.values.name}.indices", sparse.indices, True)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                add(prefix + node.output[0], node.attribute[0].t, False)
            # Exporters store equal weights once, and give the others their names this way.
            elif (
                node.op_type == "Identity"
                and (keys := (prefix + node.input[0],)) in contents.tensors
            ):
                listed = keys not in contents.unlisted
                contents.add((prefix + node.output[0],), contents.tensors[keys], listed=listed)
    contents.sources |= files.keys()
    return contents


def _graph_digest(model: Any) -> bytes:
    """Of the ops, their attributes and how they are connected. Weights are compared apart."""
    steps: list[object] = [sorted((one.domain, one.version) for one in model.opset_import)]
    graphs = [graph for _, graph in _graphs(model.graph, "")]
    steps += [[output.name for output in graph.output] for graph in graphs]
    for index, body in enumerate((*graphs, *model.functions)):
        for node in body.node:
            steps += [node.domain, node.op_type, list(node.input), list(node.output)]
            steps += [
                attribute.SerializeToString()
                for attribute in node.attribute
                if not attribute.HasField("g")
                and not (
                    index < len(graphs) and node.op_type == "Constant" and attribute.HasField("t")
                )
            ]
    return hashlib.sha256(repr(steps).encode()).digest()


def _graphs(graph: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    yield prefix, graph
    for index, node in enumerate(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g, f"{prefix}{node.name or index}.{attribute.name}.")


def _dtype(proto: Any) -> torch.dtype | None:
    """None for the dtypes that pack several elements into a byte."""
    import onnx

    dtype = vars(torch).get(name := onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name)
    packed = dtype is None or name.endswith(("int2", "int4"))
    return None if packed else dtype_named(name)


def _inline(proto: Any) -> Tensor:
    import onnx

    array = onnx.numpy_helper.to_array(proto)
    return from_numpy(array if _dtype(proto) else array.astype("float32"))


def _external(proto: Any, model: Path, files: dict[Path, memoryview]) -> Tensor:
    entries = {entry.key: entry.value for entry in proto.external_data}
    path = beside(model, entries["location"], "data file")
    if path not in files:
        files[path] = map_file(path)
    offset, what = int(entries.get("offset", 0)), f"{proto.name} in {path.name}"
    if dtype := _dtype(proto):
        stored = span(files[path], offset, math.prod(proto.dims) * dtype.itemsize, what)
        return elements(stored, dtype).view(tuple(proto.dims))
    length = int(entries.get("length", len(files[path]) - offset))
    proto.raw_data = bytes(span(files[path], offset, length, what))
    proto.ClearField("data_location")
    return _inline(proto)


ONNX = Format("ONNX", (".onnx",), _matches, _read, is_export=True)
