"""An ONNX file on ONNX Runtime. Importing this package imports neither."""

import os
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from closecall.model.errors import Error
from closecall.model.trace import Side
from closecall.sides.job import Job


class Level(IntEnum):
    """How far ONNX Runtime may rewrite the graph."""

    NONE = 0
    BASIC = 1
    EXTENDED = 2
    ALL = 3


@dataclass(frozen=True)
class OnnxFile:
    """A path, and how to run it. Only a diagnosis departs from the defaults."""

    path: Path
    level: Level = Level.ALL
    passes_off: tuple[str, ...] = ()
    # Run each node in a session of its own.
    stepwise: bool = False
    # In a stepwise run: nodes, by `Step.key`, that are computed in float64 instead.
    repaired: frozenset[str] = frozenset()


def as_onnx_file(side: object) -> OnnxFile | None:
    if isinstance(side, str | os.PathLike):
        return OnnxFile(Path(side).expanduser())
    return side if isinstance(side, OnnxFile) else None


def onnx_side(role: str, file: OnnxFile, job: Job) -> Side:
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
    from closecall.sides.onnx.side import OnnxSide

    return OnnxSide(role, file, job)
