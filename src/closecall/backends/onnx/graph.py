"""An ONNX file as plain records: its nodes in order, each with the torch code that it came from."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import torch
from torch import Tensor

from closecall.backends.onnx.external_data import ExternalData
from closecall.types.arrays import to_tensor
from closecall.types.errors import Error
from closecall.types.graph import Place
from closecall.types.stack_traces import user_frames

# The model may have been exported on another machine, so torch's folder here says nothing.
_IN_TORCH = re.compile(r"-packages[/\\]torch[/\\]")


@dataclass(frozen=True, eq=False)
class Step:
    proto: onnx.NodeProto
    # The bare name for a standard op; with its domain for any other.
    op: str
    # With their defaults; a subgraph is a `Body`.
    attributes: dict[str, Any]
    # The node's inputs ("" where one is left out), then what its subgraphs read from outside.
    inputs: tuple[str, ...]
    place: Place
    # The version of its domain that the model imports.
    opset: int

    @property
    def key(self) -> str:
        """Node names are optional; the names of values are not."""
        return str(next(filter(None, self.proto.output)))

    @property
    def name(self) -> str:
        return self.proto.name or self.key

    @property
    def label(self) -> str:
        return self.op if "." in self.op else f"onnx.{self.op}"


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: dict[str, Tensor]
    steps: tuple[Step, ...]
    # Those of `stored` that are not Constant nodes, whose names an exporter makes up.
    initializers: frozenset[str]

    def captured(self) -> list[str]:
        made = (name for step in self.steps for name in step.proto.output)
        own = {"", *self.inputs, *self.stored, *made}
        read = (*(name for step in self.steps for name in step.inputs), *self.outputs)
        return [name for name in dict.fromkeys(read) if name not in own]

    def all_steps(self) -> Iterator[Step]:
        for step in self.steps:
            yield step
            for value in step.attributes.values():
                if isinstance(value, Body):
                    yield from value.all_steps()


@dataclass(frozen=True)
class Model:
    body: Body
    opsets: dict[str, int]
    ir_version: int
    # Whether someone chose the outputs' names. The exporter's own mean nothing to the other side.
    named_outputs: bool


def load_graph(path: Path) -> onnx.ModelProto:
    """Without the tensors that it keeps in other files."""
    try:
        proto = onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except MemoryError:
        raise
    except Exception:
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        raise Error(
            f"{path} is not an ONNX model, or is cut short. Export or download it again; "
            "for a checkpoint use compare_state, and load any other model before passing it."
        )
    return proto


def read_model(path: Path) -> Model:
    proto = load_graph(path)
    named = any(
        _metadata(output).get("pkg.torch.onnx.original_node_name") != output.name
        for output in proto.graph.output
    )
    if proto.functions:
        # What cannot be inlined stays a node without a float64 form.
        with contextlib.suppress(RuntimeError, onnx.checker.ValidationError):
            proto = onnx.inliner.inline_local_functions(proto)
    opsets = {_domain(entry.domain): entry.version for entry in proto.opset_import}
    return Model(_Reader(path, opsets).body(proto.graph), opsets, proto.ir_version, named)


class _Reader:
    def __init__(self, path: Path, opsets: dict[str, int]) -> None:
        self._data, self._opsets = ExternalData(path), opsets

    def body(self, graph: onnx.GraphProto) -> Body:
        stored = {proto.name: self._tensor(proto) for proto in graph.initializer}
        steps = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                stored[node.output[0]] = self._tensor(node.attribute[0].t)
            else:
                steps.append(self._step(node))
        return Body(
            tuple(value.name for value in graph.input if value.name not in stored),
            tuple(value.name for value in graph.output),
            {name: tensor for name, tensor in stored.items() if tensor is not None},
            tuple(steps),
            frozenset(proto.name for proto in graph.initializer),
        )

    def _tensor(self, proto: onnx.TensorProto) -> Tensor | None:
        """None for strings and 4-bit numbers."""
        array = self._data.array(proto)
        return to_tensor(array) if _torch_has(array.dtype.name) else None

    def _step(self, node: onnx.NodeProto) -> Step:
        # A copy, or it would keep the whole file's weights in memory a second time.
        node, domain = onnx.NodeProto.FromString(node.SerializeToString()), _domain(node.domain)
        given = {attribute.name: attribute for attribute in node.attribute}
        with contextlib.suppress(onnx.defs.SchemaError, KeyError):
            schema = onnx.defs.get_schema(node.op_type, self._opsets[domain], domain)
            defaults = {name: found.default_value for name, found in schema.attributes.items()}
            given = {name: value for name, value in defaults.items() if value.type} | given
        attributes = {name: self._attribute(value) for name, value in given.items()}
        bodies = [value for value in attributes.values() if isinstance(value, Body)]
        captured = dict.fromkeys(name for body in bodies for name in body.captured())
        op = f"{domain}.{node.op_type}" if domain else node.op_type
        opset = self._opsets.get(domain, 1)
        return Step(node, op, attributes, (*node.input, *captured), place_of(node), opset)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self.body(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _torch_has(dtype: str) -> bool:
    return isinstance(vars(torch).get(dtype), torch.dtype) and not dtype.endswith(("int2", "int4"))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _metadata(proto: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in proto.metadata_props}


def place_of(node: onnx.NodeProto) -> Place:
    metadata, path = _metadata(node), hash(tuple(node.output))
    frames = user_frames(metadata.get("pkg.torch.onnx.stack_trace"), _IN_TORCH.search)
    module = _module(metadata.get("pkg.torch.onnx.name_scopes"), node.name)
    if not frames:
        return Place("forward", module, node.name or next(iter(node.output), None), None, path)
    file, line, function = frames[-1]
    return Place("forward", module, function, f"{file}:{line}", path)


def _module(scopes: str | None, node_name: str) -> str | None:
    if scopes:
        with contextlib.suppress(ValueError, SyntaxError, IndexError, TypeError, KeyError):
            # Modules from the outermost in, then the op.
            return str(ast.literal_eval(scopes)[-2]) or None
    # The TorchScript exporter writes /layers.0/fc/MatMul, and /fc/fc.1/Gemm in a Sequential.
    parts = node_name.split("/")[1:-1] if node_name.startswith("/") else []
    inner = zip(parts, [*parts[1:], ""], strict=False)
    return ".".join(part for part, child in inner if not child.startswith(f"{part}.")) or None
