"""Writing a file so that a failure leaves the earlier one whole."""

import contextlib
import os
import stat
import uuid
from pathlib import Path

from closecall.types.errors import Error


def write_atomically(path: Path, content: bytes) -> None:
    """As `open` would, it writes through a symbolic link and keeps the file's permissions."""
    try:
        try:
            earlier = path.stat()
        except FileNotFoundError:
            earlier = None
        if earlier and not stat.S_ISREG(earlier.st_mode):
            # A pipe or a device, such as /dev/stdout, must not be replaced by a file.
            path.write_bytes(content)
        elif earlier and not os.access(path, os.W_OK):
            raise Error(f"Cannot write {path}: it is read-only. Allow writing, or choose another.")
        else:
            _replace(Path(os.path.realpath(path)), content, earlier)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror}. Choose a folder that you can write to."
        ) from error


def _replace(path: Path, content: bytes, earlier: os.stat_result | None) -> None:
    scratch = path.with_name(f".closecall-{uuid.uuid4().hex}.tmp")
    # From its creation on, so that a private file's content is never open to others.
    mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o666
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if earlier:
            # Not every user may give a file away, and not every system has owners.
            with contextlib.suppress(OSError, AttributeError):
                os.chown(scratch, earlier.st_uid, earlier.st_gid)
            scratch.chmod(mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"Cannot create {folder}: {error.strerror}. Choose a place that you can write to."
        ) from error
