"""The outer layer of a recording: its mark, version and checksum."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from closecall.host.atomic import write_atomically
from closecall.recordings.records import VERSION
from closecall.types.errors import Error

_FORMAT = "closecall-recording"
_MANIFEST = "manifest"
# Safetensors puts the metadata first, so even a file that was cut short can be told by it.
_MARK = re.compile(
    rb'.{8}\{\s*"__metadata__"\s*:\s*\{[^{}]*"format"\s*:\s*"%b"' % _FORMAT.encode(), re.S
)
_MARK_WITHIN = 4096


class Damage(Exception):
    """What is wrong with a file, as a clause."""


def is_recording(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return bool(_MARK.match(file.read(_MARK_WITHIN)))
    except OSError:
        return False


def pack(path: Path, manifest: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write the manifest and the tensors, atomically."""
    text = json.dumps(manifest, allow_nan=False, separators=(",", ":")).encode()
    tensors = tensors | {_MANIFEST: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
    metadata = {
        "format": _FORMAT,
        "version": str(manifest.get("version", 1)),
        "sha256": _checksum(tensors),
    }
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def unpack(path: Path) -> tuple[object, dict[str, Tensor]]:
    """The manifest and the other tensors."""
    try:
        if path.exists() and not path.is_file():
            raise Error(f"{path} is no ordinary file. Give the file that record() wrote.")
        with path.open("rb") as file:
            data = file.read(_MARK_WITHIN)
            if not _MARK.match(data):
                raise Error(
                    f"{path} is no closecall recording, or its start is damaged. "
                    "Make one with closecall.record or `closecall record`."
                )
            data += file.read()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    metadata = _json(data[8 : 8 + int.from_bytes(data[:8], "little")], "header")["__metadata__"]
    version = str(metadata.get("version"))
    if not re.fullmatch("[1-9][0-9]{0,8}", version):
        raise Damage("it has no version number")
    if int(version) > VERSION:
        raise Error(
            f"{path} is a recording of version {version}, and this closecall reads up to version "
            f"{VERSION}. Upgrade closecall."
        )
    try:
        tensors = safetensors.torch.load(data)
    except Exception as error:
        raise Damage("its tensors are cut short or cannot be read") from error
    if _checksum(tensors) != metadata.get("sha256"):
        raise Damage("its checksum does not fit its contents")
    if _MANIFEST not in tensors:
        raise Damage("it has no manifest")
    return _json(_bytes(tensors.pop(_MANIFEST)), "manifest"), tensors


def _json(text: bytes, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damage(f"its {what} is cut short or is not JSON") from error


def _bytes(tensor: Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _checksum(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode() + _bytes(tensor))
    return digest.hexdigest()
