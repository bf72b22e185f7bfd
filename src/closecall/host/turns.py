"""Threads take turns with the process: its random streams and flags exist only once.

A plain lock would hang where a side waits for a thread that makes a comparison of its own. Such a
thread therefore borrows the turn, and the side cannot end its run before it is handed back.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

_POLL_SECONDS = 0.05
# A process that uses less of a core than this is doing no work.
_IDLE_SHARE = 0.1
# If other threads keep the process busy, a holder that has waited this long is taken to be stuck.
_STUCK_SECONDS = 10.0
# Where `join`, `Future.result`, `Queue.get` and an event loop wait.
_WAITING_MODULES = ("threading", "selectors")


@dataclass(eq=False)
class _Turn:
    thread: int
    borrowers: set[int] = field(default_factory=set)


_changed = threading.Condition()
# The last one is running; each of the others waits for the next.
_turns: list[_Turn] = []


@contextlib.contextmanager
def own_turn() -> Iterator[None]:
    """Reentrant."""
    turn = _Turn(threading.get_ident())
    with _changed:
        _wait_for(turn.thread)
        _turns.append(turn)
    try:
        yield
    finally:
        with _changed:
            try:
                _changed.wait_for(lambda: _turns[-1].thread == turn.thread)
            finally:
                _turns.remove(turn)
                _changed.notify_all()


def _wait_for(thread: int) -> None:
    stuck_since = time.monotonic()
    while _turns and (holder := _turns[-1]).thread != thread:
        was_waiting, cpu = _is_waiting(holder.thread), time.process_time()
        if was_waiting and thread in holder.borrowers:
            return
        woken = _changed.wait(_POLL_SECONDS)
        if woken or _turns[-1:] != [holder] or not (was_waiting and _is_waiting(holder.thread)):
            stuck_since = time.monotonic()
        elif (
            time.process_time() - cpu < _IDLE_SHARE * _POLL_SECONDS
            or time.monotonic() - stuck_since > _STUCK_SECONDS
        ):
            holder.borrowers.add(thread)


def _is_waiting(thread: int) -> bool:
    frame = sys._current_frames().get(thread)
    return frame is None or frame.f_globals.get("__name__") in _WAITING_MODULES


def _after_fork() -> None:
    """The other threads are gone, and would never hand their turns back."""
    global _changed
    _changed = threading.Condition()
    _turns[:] = [turn for turn in _turns if turn.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
