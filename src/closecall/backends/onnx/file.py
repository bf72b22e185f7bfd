"""An ONNX file as a side is given, before anything reads it."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path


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
    in_float64: frozenset[str] = frozenset()
