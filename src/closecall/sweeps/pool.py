"""Workers that are kept between cells, because starting one costs more than most cells do."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from closecall.types.errors import Error
from closecall.workers.spec import Process
from closecall.workers.worker import Worker, WorkerDied, WorkerHung, start_worker

# Each holds a torch, and perhaps a GPU context. Cells are sorted by environment, so few are needed.
_MOST_IDLE = 8
# Nothing tells an executor's process that a sweep has ended, so its workers end when left alone.
_IDLE_SECONDS = 60.0


@dataclass(eq=False)
class Lease:
    key: tuple[Hashable, ...]
    worker: Worker
    stack: contextlib.ExitStack
    # What `prepare` returned.
    prepared: Any = None
    # Cleared by a user of the worker that no longer trusts it.
    reusable: bool = True
    timer: threading.Timer | None = None

    def end(self) -> None:
        """As after a failure, which does not wait for the worker to leave by itself."""
        if self.timer:
            self.timer.cancel()
        self.stack.__exit__(Error, Error(), None)


_idle: list[Lease] = []
_lock = threading.Lock()


def _forget() -> None:
    """A forked child must not talk to its parent's workers."""
    global _idle, _lock
    _idle, _lock = [], threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


@contextlib.contextmanager
def leased(
    sweep: str, role: str, spec: Process, prepare: Callable[[Worker], Any]
) -> Iterator[Lease]:
    """A worker of this sweep with that interpreter and environment; a new one is prepared first."""
    key = (sweep, role, spec.target, spec.python, spec.arrays, *sorted(spec.env.items()))
    lease = _take(lambda idle: idle.key == key) or _start(key, role, spec, prepare)
    try:
        yield lease
    except BaseException as error:
        lease.reusable &= isinstance(error, Error) and not isinstance(
            error, WorkerDied | WorkerHung
        )
        raise
    finally:
        if lease.reusable:
            _keep(lease)
        else:
            lease.end()


@atexit.register
def end_workers(sweep: str | None = None) -> None:
    while lease := _take(lambda idle: sweep in (None, idle.key[0])):
        lease.end()


def _start(
    key: tuple[Hashable, ...], role: str, spec: Process, prepare: Callable[[Worker], Any]
) -> Lease:
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(start_worker(role, spec))
        prepared = prepare(worker)
        return Lease(key, worker, stack.pop_all(), prepared)


def _take(wanted: Callable[[Lease], bool]) -> Lease | None:
    with _lock:
        lease = next(filter(wanted, _idle), None)
        if lease:
            _idle.remove(lease)
    if lease and lease.timer:
        lease.timer.cancel()
    return lease


def _keep(lease: Lease) -> None:
    lease.timer = threading.Timer(_IDLE_SECONDS, _end_if, [lambda idle: idle is lease])
    lease.timer.daemon = True
    lease.timer.start()
    with _lock:
        _idle.append(lease)
    # Under an executor, each of its threads has one worker with the same key.
    _end_if(lambda _: len({idle.key for idle in _idle}) > _MOST_IDLE)


def _end_if(wanted: Callable[[Lease], bool]) -> None:
    if lease := _take(wanted):
        lease.end()
