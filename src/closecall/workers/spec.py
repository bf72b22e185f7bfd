"""The user's description of a side in another interpreter."""

import math
import numbers
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from closecall.types.errors import Error

# Ten times a cold compile of a model, so that only a hang reaches it.
TIMEOUT = 600.0


class Process:
    """A side that runs in another interpreter, environment or library version.

        plain = closecall.Process("model.py:build", env={"ATEN_CPU_CAPABILITY": "default"})

    Nothing starts until a comparison needs it, and the worker ends with the comparison.

    Args:
        target: "file.py:name", a factory that is called there and returns the side.
        options: The factory's keyword arguments. They travel by value, so pass weights here.
        python: The interpreter, 3.11 or newer; this one by default. It need not have closecall.
        env: Environment variables to set there. None unsets one.
        arrays: "torch" for a module or a function on tensors. "numpy" for a callable on arrays,
            with optional `vjp`, `exact` and `intermediates` methods; that worker needs no torch.
        timeout: Seconds to wait for each answer. None waits for ever.
    """

    def __init__(
        self,
        target: str,
        *,
        options: Mapping[str, Any] | None = None,
        python: str | os.PathLike[str] | None = None,
        env: Mapping[str, str | int | os.PathLike[str] | None] | None = None,
        arrays: Literal["torch", "numpy"] = "torch",
        timeout: float | None = TIMEOUT,
    ) -> None:
        if arrays not in ("torch", "numpy"):
            raise Error(f'arrays is {arrays!r}. Choose "torch" or "numpy".')
        if timeout is not None and not (
            isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf
        ):
            raise Error(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
        self._file, self._name = _split(target)
        self.options = _named("options", options)
        self.python = sys.executable if python is None else _interpreter(python)
        self.env = {name: _setting(name, value) for name, value in _named("env", env).items()}
        self.arrays = arrays
        self.timeout: float | None = timeout

    @property
    def target(self) -> str:
        return f"{self._file}:{self._name}"

    def __repr__(self) -> str:
        return f"Process({self._file.name}:{self._name})"


def _split(target: object) -> tuple[Path, str]:
    file, _, name = target.rpartition(":") if isinstance(target, str) else ("", "", "")
    if not file or not name.isidentifier():
        raise Error(f'target is {target!r}. Give "file.py:name", where name() returns the side.')
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        raise Error(f'The target file {path} does not exist. Try f"{{__file__}}:{name}".')
    return path, name


def _named(option: str, given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise Error(f"{option} must map names to values, as a dict does.")
    return dict(given)


def _interpreter(python: object) -> str:
    found = isinstance(python, str | os.PathLike) and shutil.which(os.path.expanduser(python))
    if not found:
        raise Error(f"python is {python!r}, which is no program. Give a path like venv/bin/python.")
    # Links stay as they are: a virtual environment is known by the path of its link.
    return os.path.abspath(found)


def _setting(name: str, value: object) -> str | None:
    if value is None:
        return None
    usable = isinstance(value, str | int | os.PathLike) and not isinstance(value, bool)
    if not usable or not name or "=" in name or "\0" in f"{name}{value}":
        raise Error(f"env cannot set {name!r} to {value!r}. Give a string, or None to unset it.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
