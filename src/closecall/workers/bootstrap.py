"""The script that the other interpreter runs: a keeper, which forks the worker and outlives it.

The keeper runs no user code, so it can end the worker and its descendants whatever state they
are in. Its standard input is a lifeline, which closes even if the caller is killed.
"""

import sys

# This script's neighbours must not hide the packages that have their names.
if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]

import contextlib
import faulthandler
import importlib.util
import os
import signal
import threading
import time

# Sent down the lifeline: end the worker, or first make it print where it is stuck.
STOP, STOP_HUNG = b".", b"?"
_SECONDS_TO_PRINT_STACK = 0.3
_OLDEST_PYTHON = (3, 11)
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit("closecall needs Python 3.11 or newer there, and found " + sys.version.split()[0])
    if importlib.util.find_spec("numpy") is None:
        sys.exit(f"closecall needs NumPy there. Run: {sys.executable} -m pip install numpy")
    requests, replies = map(int, sys.argv[1:3])
    _adopt_orphans()
    if worker := os.fork():
        os.close(requests)
        _keep(worker)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for pipe in (requests, replies):
        os.set_inheritable(pipe, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for package in sys.argv[3:]:
        _import_from(package)
    del sys.argv[1:]
    importlib.import_module("closecall.workers.server").serve(requests, replies)


def _import_from(folder: str) -> None:
    """Its parent folder stays off the path: that holds the caller's NumPy and torch too."""
    name = os.path.basename(folder)
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _keep(worker: int) -> None:
    threading.Thread(target=_await_stop, args=(worker,), daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    while orphans := _children():
        for orphan in orphans:
            with contextlib.suppress(OSError):
                os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    code = os.waitstatus_to_exitcode(ended[1])
    # As a shell reports a signal.
    os._exit(code if code >= 0 else 128 - code)


def _await_stop(worker: int) -> None:
    with contextlib.suppress(OSError):
        if os.read(0, 1) == STOP_HUNG:
            os.kill(worker, signal.SIGUSR1)
            time.sleep(_SECONDS_TO_PRINT_STACK)
        os.kill(worker, signal.SIGKILL)


def _adopt_orphans() -> None:
    """Descendants that left the worker's process group then become this process's children."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> "list[int]":
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry))
    return found


if __name__ == "__main__":
    main()
