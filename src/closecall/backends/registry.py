"""The kinds of side, and which of them is given what the user passed."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType
from typing import NoReturn

from closecall.backends.files import as_path
from closecall.backends.job import Job
from closecall.shadow.escapes import hidden_from_outer_study
from closecall.types.errors import Error
from closecall.types.trace import Side

# Modules under `closecall.backends`, in the order in which they are asked. Each has
#   try_open(role, given, job, stack) -> Side | None, which leaves its clean-up on `stack`,
#   diagnose(finding, trial) -> Finding | None, further experiments after a fault,
#   try_judge(trial) -> Finding | None, for a side that must be taken apart before it is judged,
# or several of these. One that runs files also has FILE_KIND, a `FileKind`. All are imported for
# every side, so each imports its own library only when it is used.
BACKENDS = (
    "quantised",
    "distributed.side",
    "process.opening",
    "dump",
    "llama_cpp",
    "openvino",
    "executorch",
    "jax",
    "onnx",
    "onnx.diagnosis",
    "compile.diagnosis",
    "torch.opening",
)


def backends_with(attribute: str) -> Iterator[ModuleType]:
    modules = (importlib.import_module(f"closecall.backends.{name}") for name in BACKENDS)
    return (module for module in modules if hasattr(module, attribute))


@contextlib.contextmanager
def open_side(role: str, given: object, job: Job) -> Iterator[Side]:
    """Whatever the side has started, such as a worker process, ends with the block."""
    with hidden_from_outer_study(), contextlib.ExitStack() as stack:
        opened = (
            backend.try_open(role, given, job, stack) for backend in backends_with("try_open")
        )
        yield next(filter(None, opened), None) or _refuse(role, given)


def _refuse(role: str, given: object) -> NoReturn:
    if (path := as_path(given)) is None:
        raise Error(
            f"The {role} is a {type(given).__name__}, which cannot be called. Pass the module or "
            "function that computes the result, and its inputs as args."
        )
    found = "not there"
    if os.path.exists(path):
        found = "a folder" if os.path.isdir(path) else "no kind of file that can be run"
    kinds = ", ".join(str(backend.FILE_KIND) for backend in backends_with("FILE_KIND"))
    raise Error(
        f"The {role} is the path {str(path)!r}, which is {found}. A path as a side must name one "
        f"of these: {kinds}. For a checkpoint use compare_state, or load the model and pass that."
    )
