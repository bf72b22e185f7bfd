"""An ONNX file on ONNX Runtime. Importing this package imports neither library."""

import contextlib
import os
import sys
from pathlib import Path

from closecall.backends.files import FileKind, as_path
from closecall.backends.job import Job
from closecall.backends.onnx.file import OnnxFile
from closecall.backends.runtime_side import RuntimeSide
from closecall.types.trace import Side

FILE_KIND = FileKind("ONNX", (".onnx",), needs=("onnx", "onnxruntime"), extra="onnx")


def as_onnx_file(given: object) -> OnnxFile | None:
    if isinstance(given, OnnxFile):
        return given
    runtime = sys.modules.get("onnxruntime")
    if runtime and isinstance(given, runtime.InferenceSession):
        require_runtime("session")
        from closecall.backends.onnx.own_session import file_of

        return file_of(given)
    path = FILE_KIND.path_of(given) or _by_content(given)
    return OnnxFile(path) if path else None


def _by_content(given: object) -> Path | None:
    """ONNX files are saved under other names too. Each starts with its IR version, as field 1."""
    if (path := as_path(given)) is None or not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), path.open("rb") as file:
        return path if file.read(1) == b"\x08" and path.suffix != ".safetensors" else None
    return None


def require_runtime(role: str) -> None:
    # ONNX Runtime reads this once, when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    FILE_KIND.require(role)


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if (file := as_onnx_file(given)) is None:
        return None
    require_runtime(role)
    from closecall.backends.onnx.runtime import OnnxRuntime

    return RuntimeSide(role, OnnxRuntime(file), job)
