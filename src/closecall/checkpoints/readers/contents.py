"""What every reader returns, and how it refuses a file."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

from torch import Tensor

# The keys that lead to a value. A flat state_dict has one per tensor, and a bare array none.
Keys = tuple[str, ...]


class Format(StrEnum):
    MODULE = "module"
    MEMORY = "in memory"
    PICKLE = "pickle"
    TORCH = "torch.save"
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"
    SAFETENSORS = "safetensors"
    DISTRIBUTED = "distributed checkpoint"
    ONNX = "ONNX"
    NUMPY = "NumPy"
    FOLDER = "folder"

    @property
    def keeps_ties(self) -> bool:
        return self in (Format.MODULE, Format.MEMORY, Format.TORCH, Format.TORCHSCRIPT)


@dataclass
class Contents:
    format: Format
    tensors: dict[Keys, Tensor] = field(default_factory=dict)
    # Numbers, strings and the like, as text.
    values: dict[Keys, str] = field(default_factory=dict)
    # Tensors that a state_dict leaves out: non-persistent buffers, attributes, graph constants.
    unlisted: set[Keys] = field(default_factory=set)
    # The file that holds each tensor, where there are several.
    shards: dict[Keys, str] = field(default_factory=dict)
    # Written by an exporter that is free to rename, transpose and fold weights.
    rewritten: bool = False
    notes: list[str] = field(default_factory=list)

    def add(self, keys: Keys, tensor: Tensor, *, listed: bool = True) -> None:
        if keys in self.tensors:
            raise Unreadable(f"it holds two tensors named {'.'.join(keys)}", "Rename one of them.")
        self.tensors[keys] = tensor
        if not listed:
            self.unlisted.add(keys)

    def include(self, other: "Contents", under: Keys = ()) -> None:
        for keys, tensor in other.tensors.items():
            self.add(under + keys, tensor, listed=keys not in other.unlisted)
        self.values.update((under + keys, text) for keys, text in other.values.items())
        self.shards.update((under + keys, shard) for keys, shard in other.shards.items())
        self.notes += other.notes


class Unreadable(Exception):
    """Why something cannot be read. Whoever knows its name turns this into an `Error`."""

    def __init__(self, cause: str, way_out: str = "Copy, download or save it again.") -> None:
        super().__init__(f"{cause}. {way_out}")


class NeedsTrust(Unreadable):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"it holds a pickled {what}, and loading that can run code",
            "If you trust the file, pass --trust (trust=True in Python).",
        )


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts layers.2 before layers.10, for formats that keep no order."""
    pieces = re.split(r"([0-9]{1,18})", name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]
