"""GGUF files, read by the gguf library. A quantised tensor stays as its bytes, row by row."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from closecall.checkpoints.readers.contents import Contents, Unreadable
from closecall.checkpoints.readers.source import Format, Source, optional_import
from closecall.types.arrays import from_numpy

_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")
# These say how the file was made, and llama.cpp computes nothing from them.
_BOOKKEEPING = re.compile(r"(GGUF|split|quantize)\..*|general\.(?!architecture).*")


def _read(source: Source) -> Contents:
    gguf, contents = optional_import("gguf", "gguf"), Contents()
    for path in _parts(source.path):
        reader = open_gguf(path)
        for tensor in reader.tensors:
            values, kind = from_numpy(tensor.data), tensor.tensor_type.name
            contents.add((tensor.name,), values.view(torch.bfloat16) if kind == "BF16" else values)
            if gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1:
                contents.quantised[tensor.name,] = kind
        settings: dict[str, Any] = reader.fields
        for name, field in settings.items():
            if not _BOOKKEEPING.fullmatch(name):
                contents.values["gguf", name] = field.contents()
        contents.sources.add(path)
    return contents


def open_gguf(path: Path, mode: str = "r") -> Any:
    class Reader(optional_import("gguf", "gguf").GGUFReader):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            # It slices the file for every token, and slices of a memmap are slow to make.
            super().__setattr__(name, np.asarray(value) if name == "data" else value)

    return Reader(path, mode)


def _parts(path: Path) -> list[Path]:
    if not (split := _PART.fullmatch(path.name)):
        return [path]
    stem, total = split.groups()
    parts = [path.with_name(f"{stem}-{n + 1:05}-of-{total}.gguf") for n in range(int(total))]
    if missing := next((part for part in parts if not part.is_file()), None):
        raise Unreadable(f"its part {missing.name} is missing", "Put all parts in one folder.")
    return parts


GGUF = Format("GGUF", (".gguf",), lambda s: s.head.startswith(b"GGUF"), _read, is_export=True)
