"""Running experiments on a compiled side, within a limit of time."""

import contextlib
import time
from contextlib import AbstractContextManager

from closecall.backends.symptom import Outcome, Symptom
from closecall.host.progress import Progress
from closecall.types.errors import Error
from closecall.types.trace import Side, Trace

# No experiment starts after this many seconds. A small model takes a tenth of it, and one of
# GPT-2's size gets its fault narrowed down to a few ops.
SECONDS_ALLOWED = 240


class Bench:
    """Runs experiments on a side until the time is up, and keeps those that it could not run."""

    def __init__(self, side: Side, symptom: Symptom, progress: Progress) -> None:
        self.side, self.symptom, self._progress = side, symptom, progress
        self.skipped: list[str] = []
        self.failed: list[str] = []
        self._deadline = time.monotonic() + SECONDS_ALLOWED

    def run(self, what: str, setup: AbstractContextManager[object] | None = None) -> Trace | None:
        if time.monotonic() >= self._deadline:
            self.skipped.append(what)
            return None
        self._progress.say(f"trying {what}")
        try:
            with setup or contextlib.nullcontext():
                return self.side.run(self.symptom.request)
        except Error:
            self.failed.append(what)
            return None

    def test(self, what: str, setup: AbstractContextManager[object] | None = None) -> Outcome:
        trace = self.run(what, setup)
        return self.symptom.outcome(trace) if trace else Outcome.UNKNOWN
