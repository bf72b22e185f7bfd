"""An ONNX graph, looked up by the names of its values."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto
from torch import Tensor

from closecall.backends.onnx.external_data import ExternalData
from closecall.types.arrays import to_tensor


class Index:
    def __init__(self, path: Path, proto: onnx.ModelProto) -> None:
        self.proto, self.data, graph = proto, ExternalData(path), proto.graph
        self.stored = {tensor.name: tensor for tensor in graph.initializer}
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.outputs = [output.name for output in graph.output]
        for node in graph.node:
            for name in reads(node):
                self.readers[name].append(node)
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self.stored[node.output[0]] = node.attribute[0].t

    def tensor(self, name: str) -> Tensor:
        """A stored value, in float32."""
        return to_tensor(self.data.array(self.stored[name]).astype(np.float32))

    def dtype(self, name: str) -> str:
        return str(onnx.helper.tensor_dtype_to_np_dtype(self.stored[name].data_type).name)

    def all_stored(self, names: Iterable[str]) -> bool:
        return all(name in self.stored for name in names if name)

    def made_by(self, name: str, *ops: str) -> NodeProto | None:
        node = self.makers.get(name)
        return node if node and node.op_type in ops else None

    def only_reader(self, name: str, *ops: str) -> NodeProto | None:
        readers = self.readers[name]
        alone = len(readers) == 1 and name not in self.outputs
        return readers[0] if alone and readers[0].op_type in ops else None


def attributes(node: NodeProto) -> dict[str, Any]:
    return {entry.name: onnx.helper.get_attribute_value(entry) for entry in node.attribute}


def operand(node: NodeProto, position: int) -> str:
    """Empty where an optional input is left out."""
    return str(node.input[position]) if position < len(node.input) else ""


def with_inner_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_inner_nodes(attribute.g.node)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and what its branches read."""
    inner = list(with_inner_nodes([node]))
    returned = [value.name for own in inner for a in own.attribute for value in a.g.output]
    return [name for own in inner for name in own.input if name] + returned
