"""The resume file: a header, then one line of JSON for each finished cell.

Lines are only ever appended, so a kill can tear at most the last one.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import torch

from closecall.host.atomic import write_atomically
from closecall.host.flags import PLACEMENT, changed_flags
from closecall.sweeps.conditions.axes import Spot
from closecall.sweeps.conditions.outcomes import HUNG, LABELS, Outcome
from closecall.sweeps.payload import Setup
from closecall.types.errors import Error
from closecall.types.finding import Culprit
from closecall.workers.packing import own_modules

# Raised when a line changes its meaning.
FORMAT = 1
_KIND = "closecall sweep"
_AFRESH = "Delete it to start afresh, or name another file."


class Journal:
    """Without a file, it remembers nothing."""

    def __init__(self, setup: Setup, file: IO[bytes] | None = None) -> None:
        self._setup, self._file = setup, file
        self._known: dict[str, Outcome] = {}

    def recall(self, spot: Spot) -> Outcome | None:
        return self._known.get(_key(self._setup.grid.labels(spot))) if self._known else None

    def record(self, spot: Spot, outcome: Outcome) -> None:
        if self._file:
            cell = {"point": self._setup.grid.labels(spot), "timeout": self._setup.timeout}
            self._file.write(_line(cell | dataclasses.asdict(outcome)))
            self._file.flush()
            os.fsync(self._file.fileno())

    def read(self, line: bytes) -> None:
        data = json.loads(line)
        point, timeout = data.pop("point"), data.pop("timeout")
        culprit = data["culprit"] and Culprit(**data["culprit"])
        texts = {name: tuple(data.get(name, ())) for name in ("notes", "scope", "skipped")}
        outcome = Outcome(**data | texts | {"culprit": culprit})
        if outcome.label not in LABELS:
            raise ValueError(outcome.label)
        # A cell that ran out of time gets another chance under another limit.
        if outcome.label != HUNG or timeout == self._setup.timeout:
            self._known[_key(point)] = outcome


@contextlib.contextmanager
def open_journal(setup: Setup, resume: str | os.PathLike[str] | None) -> Iterator[Journal]:
    if resume is None:
        yield Journal(setup)
        return
    if not isinstance(resume, str | os.PathLike):
        raise Error(f"resume is {resume!r}. Give the path of a file, which need not exist yet.")
    path, header = Path(resume), _header(setup)
    with contextlib.ExitStack() as stack:
        try:
            if not path.exists() or (path.is_file() and not path.stat().st_size):
                write_atomically(path, _line(header))
            file = stack.enter_context(path.open("r+b"))
        except OSError as error:
            raise Error(f"Cannot resume from {path}: {error.strerror}.") from error
        _lock(file, path)
        _check(file.readline(), header, path)
        journal = Journal(setup, file)
        for number, line in enumerate(file.readlines(), start=2):
            if not line.endswith(b"\n"):
                file.seek(-len(line), os.SEEK_END)
                file.truncate()
                break
            try:
                journal.read(line)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise Error(f"Line {number} of {path} is damaged. Delete that line.") from error
        yield journal


def _lock(file: IO[bytes], path: Path) -> None:
    # Some systems and file systems have no locks.
    with contextlib.suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise Error(f"Another sweep is writing to {path}. Wait for it to end.") from None


def _header(setup: Setup) -> dict[str, Any]:
    grid = setup.grid
    return {
        "kind": _KIND,
        "format": FORMAT,
        "case": _fingerprint(setup.case),
        "axes": sorted(axis.name for axis in grid.axes),
        "reference": {name: repr(value) for name, value in grid.first.items()},
        "torch": str(torch.__version__),
        "flags": {n: repr(value) for n, value in changed_flags().items() if n not in PLACEMENT},
        # The main script is left out, so that its axes can be given more values.
        "sources": {file: _digest(file) for n, file in own_modules().items() if n != "__main__"},
    }


def _check(line: bytes, header: dict[str, Any], path: Path) -> None:
    found = None
    with contextlib.suppress(ValueError):
        found = json.loads(line)
    if not isinstance(found, dict) or found.get("kind") != _KIND or not line.endswith(b"\n"):
        raise Error(f"{path} is not a resume file, and was left as it is. Name another file.")
    for field, problem in (
        ("format", f"has format {found.get('format')!r}, and this closecall reads {FORMAT}"),
        ("axes", f"is of a sweep over {found.get('axes')}"),
        ("reference", "is of a sweep whose reference ran under other settings"),
        ("case", "is of another case, or the case's file has changed since"),
        ("torch", f"was written under torch {found.get('torch')}"),
    ):
        if found.get(field) != header[field]:
            raise Error(f"{path} {problem}. {_AFRESH}")
    # A file of format 1 need not have these two fields.
    if found.get("flags", header["flags"]) != header["flags"]:
        raise Error(f"{path} was written under other backend flags. {_AFRESH}")
    sources = found.get("sources")
    for file, digest in sources.items() if isinstance(sources, dict) else ():
        if header["sources"].get(file, digest) != digest:
            raise Error(f"{path} was written before {file} was changed. {_AFRESH}")


def _digest(file: str) -> str | None:
    with contextlib.suppress(OSError):
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return None


def _fingerprint(case: Callable[..., Any]) -> str:
    """Of the case's name, its file, and the numbers and text that were bound to it."""
    bound: list[Any] = []
    while isinstance(case, functools.partial):
        bound += [*case.args, *case.keywords, *case.keywords.values()]
        case = case.func
    function = case if inspect.isroutine(case) else type(case).__call__
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):
            bound.append(cell.cell_contents)
    plain = [value for value in bound if isinstance(value, int | float | str | torch.dtype)]
    digest = hashlib.sha256(ascii((function.__qualname__, plain)).encode())
    if code := getattr(inspect.unwrap(function), "__code__", None):
        try:
            digest.update(Path(code.co_filename).read_bytes())
        except OSError:
            digest.update(code.co_code)
    return digest.hexdigest()


def _key(labels: dict[str, str]) -> str:
    return json.dumps(labels, sort_keys=True)


def _line(data: dict[str, Any]) -> bytes:
    return json.dumps(data).encode() + b"\n"
