"""Tensors that an ONNX model keeps in files beside it.

onnx's own reader refuses symbolic and hard links, of which a Hugging Face cache is made:
https://github.com/onnx/onnx/issues/7616
"""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, set_external_data, uses_external_data
from torch import Tensor

from closecall.types.arrays import to_numpy
from closecall.types.errors import Error

# Shape inference reads small tensors, and only where they are in the model itself.
_INLINE_BYTES = 1024


class ExternalData:
    def __init__(self, model: Path) -> None:
        self._model = model

    def array(self, proto: onnx.TensorProto) -> np.ndarray[Any, Any]:
        """The values of any tensor of the model, wherever it keeps them."""
        try:
            return onnx.numpy_helper.to_array(self._inlined(proto))
        except (OSError, ValueError, TypeError, KeyError) as error:
            files = [entry.value for entry in proto.external_data if entry.key == "location"]
            where = f"{files[0]}, which must lie whole beside it" if files else "a damaged form"
            raise Error(
                f"{self._model} keeps {proto.name} in {where} ({error}). Copy or export it again."
            ) from error

    def _inlined(self, proto: onnx.TensorProto) -> onnx.TensorProto:
        if not uses_external_data(proto):
            return proto
        info = ExternalDataInfo(proto)
        location, path = PurePath(info.location), self._model.parent / info.location
        if location.is_absolute() or ".." in location.parts:
            raise ValueError("that is outside the model's folder")
        if not path.is_file():
            raise ValueError("there is no such file")
        offset, size = info.offset or 0, path.stat().st_size
        if offset + (info.length or 0) > size:
            raise ValueError(f"it has only {size:,} bytes")
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(info.length or -1)
        return onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=data)


def save_with_weights(model: Path, weights: Mapping[str, Tensor], folder: Path) -> Path:
    """A copy of the model with some weights replaced.

    The tensors go to a file of their own, because protobuf cannot hold more than 2 GB.
    """
    proto = onnx.load_model(model, format="protobuf", load_external_data=False)
    source = ExternalData(model)
    with (folder / "weights").open("wb") as file:
        for name, tensor in _tensors(proto.graph):
            if name in weights or uses_external_data(tensor):
                values = to_numpy(weights[name]) if name in weights else source.array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
            if (length := len(data := tensor.raw_data)) > _INLINE_BYTES:
                set_external_data(tensor, "weights", file.tell(), length)
                file.write(data)
                tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


def _tensors(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield node.output[0] if node.op_type == "Constant" else "", attribute.t
            elif attribute.HasField("g"):
                yield from _tensors(attribute.g)
