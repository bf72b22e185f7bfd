"""What a reader is given, and how it describes its format."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from closecall.checkpoints.readers.archive import ZIP_MAGIC, Archive
from closecall.checkpoints.readers.contents import Contents, Unreadable
from closecall.checkpoints.readers.raw import map_file

# Enough to hold the signature of every format.
_HEAD_BYTES = 512


@dataclass
class Source:
    path: Path
    # The user allows code in the file to run.
    trust: bool = False

    @cached_property
    def data(self) -> memoryview:
        return map_file(self.path)

    @cached_property
    def head(self) -> bytes:
        return bytes(self.data[:_HEAD_BYTES])

    @cached_property
    def archive(self) -> Archive:
        return Archive(self.data)

    @property
    def members(self) -> list[str]:
        """The names in the zip archive, if it is one."""
        return self.archive.names if self.head.startswith(ZIP_MAGIC) else []


class Format(NamedTuple):
    name: str
    # Content decides the format. Suffixes only keep a broken file in a folder from being missed.
    suffixes: tuple[str, ...]
    matches: Callable[[Source], bool]
    read: Callable[[Source], Contents]
    # Files of this format are made from another checkpoint, and often lie beside it.
    is_export: bool = False


def optional_import(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Unreadable(
            f"its format needs the {module} package, which is not installed",
            f"Run: pip install 'closecall[{extra}]'",
        ) from None
