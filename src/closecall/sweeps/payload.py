"""A sweep as bytes, and its unpacking in a worker."""

import contextlib
import functools
import importlib
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from closecall.comparison.cases import CASE_MODULE, load_case_file
from closecall.host.flags import Flags, apply_flags, changed_flags
from closecall.sweeps.grid import Grid
from closecall.sweeps.pool import Lease, leased
from closecall.types.errors import Error
from closecall.workers.packing import by_value, own_modules, pack
from closecall.workers.spec import Process
from closecall.workers.worker import Worker

# Importing torch takes a few seconds, and on a busy machine many. That is no cell's fault.
SECONDS_TO_START = 60.0
_OP_DEFINITIONS = (torch.library.CustomOpDef, torch.library.Library)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Setup:
    """All that a cell is made from."""

    # Tells this sweep's workers from those of any other.
    token: str
    case: Callable[..., Any]
    grid: Grid
    timeout: float | None


@dataclass(frozen=True)
class Payload:
    """A `Setup` that a process can pass on without importing the user's code."""

    token: str
    packed: bytes
    path: tuple[str, ...]
    case_file: str | None
    # Modules to import first, for the ops that they register.
    imports: tuple[str, ...]
    flags: Flags


class _InWorker(Process):
    def __repr__(self) -> str:
        return "in its worker"


# In a worker: what it was sent, and whether it is still importing that.
received: tuple[Payload, Setup]
unpacking = False


def make_payload(setup: Setup) -> Payload:
    """What a worker can import goes by name, so that its top level runs in that environment."""
    whole, home = unimportable_modules(), home_of(setup.case)
    scope = list(vars(sys.modules[home]).values()) if home in whole else []
    if any(isinstance(value, _OP_DEFINITIONS) for value in scope):
        raise Error(f"{home} defines custom ops, and a worker cannot import it")
    imports = [value.__name__ for value in scope if type(value) is types.ModuleType] or [home]
    try:
        with by_value(whole):
            packed = pack(setup, file_names=True)
    except Exception:
        # An import hook may still find them.
        packed = pack(setup, file_names=True)
    case_file = sys.modules.get(CASE_MODULE) if CASE_MODULE.encode() in packed else None
    flags = changed_flags()
    if any("THREAD" in name.upper() for name in setup.grid.variables):
        del flags["threads"]
    path = tuple(str(Path(entry).absolute()) for entry in sys.path)
    file = case_file.__file__ if case_file else None
    return Payload(
        setup.token, packed, path, file, tuple(n for n in imports if n not in whole), flags
    )


def home_of(case: Callable[..., Any]) -> str:
    return str(getattr(unbound(case), "__module__", ""))


def unbound(case: Callable[..., Any]) -> Callable[..., Any]:
    return unbound(case.func) if isinstance(case, functools.partial) else case


def unimportable_modules() -> list[str]:
    def on_path(name: str, file: Path) -> bool:
        found = file.parent if file.name == "__init__.py" else file.with_suffix("")
        return any(Path(entry, *name.split(".")).absolute() == found for entry in sys.path)

    own = own_modules().items()
    found = [name for name, file in own if name != CASE_MODULE and not on_path(name, Path(file))]
    # A notebook's has no file.
    return list({"__main__", *found})


@contextlib.contextmanager
def worker_with(payload: Payload, role: str, env: Mapping[str, str | None]) -> Iterator[Lease]:
    def prepare(worker: Worker) -> None:
        worker.call("apply", _unpack, payload)

    spec = _InWorker(f"{__file__}:{_unpack.__name__}", env=env)
    with leased(payload.token, role, spec, prepare) as lease:
        yield lease


def forget_compiled_code() -> None:
    """Earlier cells would use up the recompile limit, and make later shapes dynamic."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def _unpack(payload: Payload) -> None:
    global received, unpacking
    sys.path[:] = dict.fromkeys([*payload.path, *sys.path])
    apply_flags(payload.flags)
    unpacking = True
    for name in payload.imports:
        # If the case really needs one that fails, unpickling says so.
        with contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
    try:
        if payload.case_file:
            load_case_file(Path(payload.case_file))
        received = payload, pickle.loads(payload.packed)
    except (Exception, SystemExit) as error:
        raise Error(
            f"A worker cannot load the case: {type(error).__name__}: {error}\n"
            "Define the case in a file that it can import, or pass isolate=False."
        ) from error
    unpacking = False
    if (received[1].timeout or SECONDS_TO_START) < SECONDS_TO_START:
        # The first shadow run would import it, out of that cell's time.
        importlib.import_module("torch._dynamo")
