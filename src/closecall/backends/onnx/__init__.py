"""An ONNX file on ONNX Runtime. Importing this package imports neither."""

import contextlib
import os
from pathlib import Path

from closecall.backends.jax.arguments import with_tensors
from closecall.backends.job import Job
from closecall.backends.onnx.file import OnnxFile
from closecall.types.errors import Error
from closecall.types.trace import Side


def as_onnx_file(side: object) -> OnnxFile | None:
    if isinstance(side, str | os.PathLike):
        return OnnxFile(Path(side).expanduser())
    return side if isinstance(side, OnnxFile) else None


def try_open(role: str, given: object, job: Job, stack: contextlib.ExitStack) -> Side | None:
    if (file := as_onnx_file(given)) is None:
        return None
    if not os.path.isfile(file.path):
        found = "a folder" if os.path.isdir(file.path) else "not there"
        raise Error(
            f"The {role} is the path {str(file.path)!r}, which is {found}. "
            "A path as a side must name an ONNX file."
        )
    # ONNX Runtime reads this once, when it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnx  # noqa: F401
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise Error(
            f"The {role} is a file, and running ONNX files needs {error.name}. "
            "Run: pip install 'closecall[onnx]'"
        ) from error
    from closecall.backends.onnx.side import OnnxSide

    return OnnxSide(role, file, with_tensors(job))
