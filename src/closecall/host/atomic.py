"""Writing a file so that a failure leaves the earlier one whole."""

import os
import uuid
from pathlib import Path

from closecall.types.errors import Error


def write_atomically(path: Path, content: bytes) -> None:
    scratch = path.with_name(f".closecall-{uuid.uuid4().hex}.tmp")
    try:
        try:
            with scratch.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to."
        ) from error


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot create {folder}: {error.strerror}. Choose a place that you can write to."
        ) from error
