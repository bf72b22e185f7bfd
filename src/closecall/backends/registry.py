"""The kinds of side, and which of them is given what the user passed."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from closecall.backends.job import Job
from closecall.types.trace import Side

# Modules under `closecall.backends`, in the order in which they are asked. Each has
#   try_open(role, given, job, stack) -> Side | None, which leaves its clean-up on `stack`,
#   diagnose(finding, trial) -> Finding | None, further experiments after a fault,
# or both. All are imported for every side, so each imports its own library only when it is used.
BACKENDS = (
    "distributed.side",
    "process.opening",
    "jax",
    "onnx",
    "onnx.diagnosis",
    "compile.diagnosis",
    "torch.opening",
)


def backends_with(function: str) -> Iterator[ModuleType]:
    modules = (importlib.import_module(f"closecall.backends.{name}") for name in BACKENDS)
    return (module for module in modules if hasattr(module, function))


@contextlib.contextmanager
def open_side(role: str, given: object, job: Job) -> Iterator[Side]:
    """Whatever the side has started, such as a worker process, ends with the block."""
    with contextlib.ExitStack() as stack:
        opened = (
            backend.try_open(role, given, job, stack) for backend in backends_with("try_open")
        )
        yield next(side for side in opened if side is not None)
