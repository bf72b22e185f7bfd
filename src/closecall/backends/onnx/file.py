"""An ONNX file as a side is given, before anything reads it."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

Providers = tuple[tuple[str, dict[str, str]], ...]


class Level(IntEnum):
    """How far ONNX Runtime may rewrite the graph."""

    NONE = 0
    BASIC = 1
    EXTENDED = 2
    ALL = 3


@dataclass(frozen=True)
class OnnxFile:
    """A path, and how to run it. A user's session, or a diagnosis, departs from the defaults."""

    path: Path
    level: Level = Level.ALL
    passes_off: tuple[str, ...] = ()
    # Run each node in a session of its own.
    stepwise: bool = False
    # In a stepwise run: nodes, by `Step.key`, that are computed in float64 instead.
    in_float64: frozenset[str] = frozenset()
    # The execution providers with their options, unless it is just the CPU's.
    providers: Providers | None = field(default=None, hash=False)
    # The user's own `InferenceSession`. A copy with other settings does not inherit it.
    session: Any = field(default=None, init=False, compare=False)
