"""Telling a deadlock from slow work: each rank says when it only waits for the others."""

import contextlib
import json
import linecache
import os
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from closecall.shadow.places import TORCH_FOLDER

_SECONDS_PER_TICK = 0.5
# Ranks that have all been idle in a collective for this long have nothing on its way to them.
_SECONDS_TO_DEADLOCK = 4
# The share of a core that gloo's polling and this watcher use is far below this.
_IDLE = 0.03
_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_COLLECTIVES = (f"{TORCH_FOLDER}distributed{os.sep}", f"{TORCH_FOLDER}nn{os.sep}parallel{os.sep}")
# Reading from a slow disk is idle too.
_CHECKPOINTS = f"{TORCH_FOLDER}distributed{os.sep}checkpoint{os.sep}"
# Calls that block in C++: an op such as `wait_tensor`, and DDP's reduction at the end of backward.
_BLOCKING = ("__call__", "redispatch", "_engine_run_backward")


class Wait(NamedTuple):
    where: str
    # By the monotonic clock, which the processes of one machine share.
    since: float
    until: float


def watch(folder: Path, rank: int) -> None:
    """Report on the calling thread for as long as the process lives."""
    arguments = _file(folder, rank), threading.get_ident()
    threading.Thread(target=_watch, args=arguments, daemon=True).start()


def read(folder: Path, rank: int) -> Wait | None:
    try:
        return Wait(*json.loads(_file(folder, rank).read_text()))
    except OSError:
        return None


def deadlocked(waits: Sequence[Wait | None], since: float) -> bool:
    """Whether all of them have been waiting at the same time, after `since`."""
    known = [wait for wait in waits if wait]
    if len(known) < len(waits):
        return False
    start = max(since, *(wait.since for wait in known))
    return min(wait.until for wait in known) - start > _SECONDS_TO_DEADLOCK


def _file(folder: Path, rank: int) -> Path:
    return folder / f"waiting-{rank}"


def _watch(file: Path, thread: int) -> None:
    def used() -> float:
        return time.process_time() - time.thread_time()

    last, since, used_before = None, 0.0, 0.0
    while True:
        time.sleep(_SECONDS_PER_TICK)
        now, (spot, where) = time.monotonic(), _look(thread)
        idle = spot == last and used() - used_before < _IDLE * (now - since)
        with contextlib.suppress(OSError):
            if where and idle:
                draft = file.with_suffix(".new")
                draft.write_text(json.dumps(Wait(where, since, now)))
                draft.replace(file)
            else:
                last, since, used_before = spot, now, used()
                file.unlink()


def _look(thread: int) -> tuple[object, str | None]:
    """Where the thread stands, and the user's line if that is in a collective."""
    top = sys._current_frames()[thread]
    frames: list[FrameType] = [top]
    while frames[-1].f_back:
        frames.append(frames[-1].f_back)
    spot = [(frame.f_code, frame.f_lasti) for frame in frames]
    file, name = top.f_code.co_filename, top.f_code.co_name
    if not (
        # Python's own locks, sleeps and pipes have a frame or a line that does not match.
        (file.startswith(_COLLECTIVES) and not file.startswith(_CHECKPOINTS))
        or (file.startswith(TORCH_FOLDER) and name in _BLOCKING)
        or "wait()" in linecache.getline(file, top.f_lineno)
    ):
        return spot, None
    for frame in frames:
        code = frame.f_code
        if not code.co_filename.startswith((TORCH_FOLDER, _PACKAGE, "<")):
            return spot, f"{code.co_filename}:{frame.f_lineno}, in {code.co_qualname}"
    in_backward = any(frame.f_code.co_name == _BLOCKING[-1] for frame in frames)
    return spot, "a reduction of gradients" if in_backward else "the joining of the results"
