"""What a stage returned: something to run, something to read tensors from, both or neither."""

import contextlib
import io
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from torch.export import ExportedProgram

from closecall.backends.torch.discovery import find_roots
from closecall.checkpoints.readers import read_path
from closecall.checkpoints.readers.onnx_files import ONNX
from closecall.types.errors import Error
from closecall.workers.spec import Process


class Product(NamedTuple):
    label: str
    # A side for `compare`, and one for `compare_state`.
    side: Any = None
    state: Any = None
    # It lives in this process, where the next stage can change it.
    live: bool = False
    # A file with code as well as weights.
    holds_program: bool = False


def product_of(value: Any, folder: Path) -> Product:
    label = "nothing" if value is None else type(value).__name__
    if isinstance(value, nn.Module | ExportedProgram):
        return Product(label, value, value, live=True)
    if isinstance(value, Mapping):
        return Product(label, None, value, live=True)
    if isinstance(value, str | os.PathLike):
        return _file(Path(value), label)
    if (data := _serialised(value)) is not None:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(data)
        return _file(Path(file.name), label)._replace(label=label)
    if isinstance(value, Process):
        return Product(label, value)
    if callable(value) and not isinstance(value, type):
        modules = [root for root in find_roots(value).values() if isinstance(root, nn.Module)]
        return Product(label, value, modules[0] if len(modules) == 1 else None, live=True)
    return Product(label)


def _serialised(value: Any) -> bytes | bytearray | None:
    if isinstance(value, bytes | bytearray):
        return value
    if isinstance(value, io.BytesIO) and not value.closed:
        return value.getvalue()
    if type(value).__name__ in ("ONNXProgram", "ModelProto"):
        data: bytes = getattr(value, "model_proto", value).SerializeToString()
        return data
    return None


def _file(path: Path, label: str) -> Product:
    """A file is read as `closecall diff` reads it, so nothing in it is run or unpickled."""
    with contextlib.suppress(Error, OSError, ValueError):
        contents = read_path(path)
        side = path if contents.format == ONNX.name else None
        return Product(f"{contents.format} file", side, path, holds_program=bool(contents.graph))
    return Product(label)
