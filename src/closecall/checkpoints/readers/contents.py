"""What every reader returns, and how it refuses a file."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor

from closecall.types.errors import Error

# The keys that lead to a value. A flat state_dict has one per tensor, and a bare array none.
Keys = tuple[str, ...]


class OtherFile(NamedTuple):
    """A file in a checkpoint's folder that was not read with the weights."""

    path: Path
    kind: Literal["settings", "weights", "unknown"]
    # The model is whole without it: it is training state, or the same weights in another form.
    optional: bool


@dataclass
class Contents:
    tensors: dict[Keys, Tensor] = field(default_factory=dict)
    # Numbers, strings and other values that are no tensors.
    values: dict[Keys, Any] = field(default_factory=dict)
    # Tensors that a state_dict leaves out: non-persistent buffers, attributes, graph constants.
    unlisted: set[Keys] = field(default_factory=set)
    # The class of each object that may hold weights in a form that only the class understands.
    # Its parts are among `tensors` and `values`, under its keys.
    unknown: dict[Keys, str] = field(default_factory=dict)
    # The class of each object whose parts could not be read at all.
    unread: dict[Keys, str] = field(default_factory=dict)
    # The GGUF type of each tensor that is held as its quantised bytes.
    quantised: dict[Keys, str] = field(default_factory=dict)
    # The file that holds each tensor, where there are several.
    shards: dict[Keys, str] = field(default_factory=dict)
    # The files that were read, and by their relative paths, the others in the same folder.
    sources: set[Path] = field(default_factory=set)
    other_files: dict[str, OtherFile] = field(default_factory=dict)
    # A digest of the graph, for formats that store one beside the weights.
    graph: bytes = b""
    notes: list[str] = field(default_factory=list)
    # The name of the file's format. Empty for objects in memory.
    format: str = ""
    is_module: bool = False
    # Tensors that shared memory when they were saved still do.
    keeps_ties: bool = False
    # Written by an exporter that is free to rename, transpose and fold weights.
    rewritten: bool = False
    # It holds pickled objects that only their own code could rebuild.
    has_placeholders: bool = False

    def add(self, keys: Keys, tensor: Tensor, *, listed: bool = True) -> None:
        if keys in self.tensors:
            raise Unreadable(f"it holds two tensors named {'.'.join(keys)}", "Rename one of them.")
        self.tensors[keys] = tensor
        if not listed:
            self.unlisted.add(keys)

    def include(self, other: "Contents", under: Keys = ()) -> None:
        for keys, tensor in other.tensors.items():
            self.add(under + keys, tensor, listed=keys not in other.unlisted)
        self.values.update((under + keys, value) for keys, value in other.values.items())
        self.unknown.update((under + keys, name) for keys, name in other.unknown.items())
        self.unread.update((under + keys, name) for keys, name in other.unread.items())
        self.shards.update((under + keys, shard) for keys, shard in other.shards.items())
        self.quantised.update((under + keys, kind) for keys, kind in other.quantised.items())
        self.sources |= other.sources
        self.graph += other.graph
        self.notes += other.notes
        self.rewritten |= other.rewritten
        self.has_placeholders |= other.has_placeholders


class Unreadable(Exception):
    """Why something cannot be read. `reading` adds the file's name, and makes it an `Error`."""

    def __init__(self, cause: str, way_out: str = "Copy, download or save it again.") -> None:
        super().__init__(f"{cause}. {way_out}")


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong into an error that names the file."""
    try:
        yield
    except Error:
        raise
    except Unreadable as error:
        raise Error(f"Cannot read {name}: {error}") from None
    except MemoryError as error:
        raise Error(
            f"Cannot read {name}: it is damaged, or too large for memory ({error}). "
            "Large tensors are best saved with safetensors."
        ) from None
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise Error(
                f"Cannot read {name}: {error.strerror}. Check the path and its permissions."
            ) from error
        # A damaged file can make a parser fail in any way.
        cause = Unreadable(f"it is truncated or damaged ({type(error).__name__}: {error})")
        raise Error(f"Cannot read {name}: {cause}") from error


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layers.2 before layers.10, for formats that keep no order."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
