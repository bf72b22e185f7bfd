"""A line on stderr that says what long work is doing."""

import sys
import time
from types import TracebackType
from typing import Self

from closecall.types.wording import printable

# Work shorter than this is over before anyone wonders.
_QUIET_SECONDS = 2.0
_ERASE_LINE = "\r\x1b[K"


class Progress:
    """Rewrites one line on a terminal and is silent elsewhere, so logs stay clean."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._shown:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)

    def say(self, activity: str) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed >= _QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
            self._shown = True
            line = f"{_ERASE_LINE}closecall, {elapsed:.0f} s: {printable(activity)}"
            print(line, end="", file=sys.stderr, flush=True)
