"""Case files: Python files whose `case()` returns the arguments of a verb."""

import importlib
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from closecall.report.report import Report
from closecall.types.errors import Error, SideError

# The value of a case's `study` key -> the name of its verb.
_VERBS = {
    "compare": "compare",
    "audit": "audit",
    "runs": "compare_runs",
    "many": "compare_many",
    "stages": "compare_stages",
    "training": "compare_training",
}
CASE_MODULE = "closecall_case"
_EXAMPLE = 'return {"reference": model, "candidate": port, "args": (x,)}'


def run_case_file(path: Path) -> Report:
    return run_case(read_case(path))


def read_case(path: Path) -> object:
    factory = getattr(load_case_file(path), "case", None)
    if not callable(factory):
        raise Error(f"{path} defines no case(). Add one that ends in: {_EXAMPLE}")
    try:
        return factory()
    except (Exception, SystemExit) as error:
        raise SideError(f"case() in {path} raised {type(error).__name__}: {error}") from error


def load_case_file(path: Path) -> types.ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Give a Python case file.") from error
    module = types.ModuleType(CASE_MODULE)
    module.__file__ = str(path.resolve())
    # As for a script: its neighbours can be imported, and dataclasses and pickle can find it.
    sys.path.insert(0, str(path.resolve().parent))
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise SideError(f"Loading {path} raised {type(error).__name__}: {error}") from error
    return module


def run_case(case: object) -> Report:
    _, verb, arguments = bind_case(case)
    return verb(**arguments)


def bind_case(case: object) -> tuple[str, Callable[..., Report], dict[str, Any]]:
    """The kind of study, its verb, and the verb's arguments with the defaults filled in."""
    if not isinstance(case, Mapping):
        raise Error(f"case() returned {type(case).__name__}, not a dict. End it in: {_EXAMPLE}")
    arguments = dict(case)
    study = arguments.pop("study", "compare")
    if not isinstance(study, str) or study not in _VERBS:
        raise Error(f"The case asks for study {study!r}. Choose from: {', '.join(_VERBS)}.")
    name = _VERBS[study]
    verb: Callable[..., Report] = getattr(importlib.import_module("closecall"), name)
    signature = inspect.signature(verb)
    try:
        bound = signature.bind(**arguments)
    except TypeError as error:
        keys = ", ".join(signature.parameters)
        raise Error(f"The case does not fit {name}(): {error}. Its keys are: {keys}.") from error
    bound.apply_defaults()
    return study, verb, dict(bound.arguments)
