"""Trying snippets in a worker process, against the clock.

The search guesses at sizes that a kernel was never meant for, so a trial may crash or hang.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from closecall.host.progress import Progress
from closecall.shrinking import kernels, launches, running, source
from closecall.shrinking.program import Unshrinkable
from closecall.shrinking.running import Outcome
from closecall.shrinking.snippet import Snippet
from closecall.types.finding import Verdict
from closecall.workers.spec import Process
from closecall.workers.worker import Worker, WorkerDied, WorkerHung, start_worker

# Workers need Linux or macOS. Elsewhere trials run in the caller's process.
ISOLATED = os.name == "posix"
# Inductor's first compile in a process can take minutes on a busy machine.
SECONDS_TO_RUN = 300
# A smaller snippet has hung if it takes this many times as long as the slowest so far,
# and at least this many seconds.
_HUNG = 10
# The first trials start the worker and a compiler, and there is no script without one that fails.
# So they are no part of the budget.
_FREE_STARTS = 4


class Trials:
    def __init__(self, seconds: float, progress: Progress, stack: contextlib.ExitStack) -> None:
        """`stack` holds the worker."""
        self._deadline, self.progress = time.monotonic() + seconds, progress
        self._stack = stack
        self._worker: Worker | None = None
        self._registered: set[str] = set()
        self._env: dict[str, str] = {}
        self._last_took = self._slowest = 0.0
        self._starts = 0
        self.ran_out = False
        # Trials that crashed or hung.
        self.lost = 0

    def has_time(self) -> bool:
        """For one more trial like the last."""
        self.ran_out |= time.monotonic() + self._last_took > self._deadline
        return not self.ran_out

    def start(self, snippet: Snippet) -> Outcome | None:
        """A snippet at its recorded sizes. None if it raises, crashes or hangs."""
        # This refuses an argument that a script cannot spell.
        source.definitions(snippet)
        started, self._starts = time.monotonic(), self._starts + 1
        outcome = self._run(snippet, None, SECONDS_TO_RUN)
        if self._starts <= _FREE_STARTS:
            self._deadline += time.monotonic() - started
            self._last_took = 0.0
        return outcome

    def vary(
        self, snippet: Snippet, refit: Callable[[Snippet], Snippet] | None = None
    ) -> Outcome | None:
        """A snippet with other inputs than one that has run. `refit` adapts its ops to them."""
        return self._run(snippet, refit, min(_HUNG * max(self._slowest, 1.0), SECONDS_TO_RUN))

    def verdict(self, snippet: Snippet) -> Verdict:
        self.progress.say("judging the ops that were cut out")
        return self._call(SECONDS_TO_RUN, running.judge_snippet, snippet) or Verdict.INCONCLUSIVE

    def _run(
        self, snippet: Snippet, refit: Callable[[Snippet], Snippet] | None, timeout: float
    ) -> Outcome | None:
        self.progress.say(f"shrinking: {snippet.ops} ops on {snippet.elements:,} elements")
        outcome: Outcome | None = self._call(timeout, running.run_snippet, snippet, refit)
        if outcome:
            self._slowest = max(self._slowest, self._last_took)
        return outcome

    def _call(
        self, timeout: float, function: Callable[..., Any], snippet: Snippet, *more: object
    ) -> Any:
        try:
            worker = self._worker_for(snippet) if ISOLATED else None
            with self._timed():
                if worker is None:
                    return function(snippet, *more)
                worker.timeout = timeout
                return worker.call("apply", function, snippet, *more)
        except (WorkerDied, WorkerHung):
            self._end_worker()
            self.lost += 1
            return None

    def _end_worker(self) -> None:
        self._stack.close()
        self._worker, self._registered = None, set()

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._last_took = time.monotonic() - started

    def _worker_for(self, snippet: Snippet) -> Worker:
        """It gets the user's ops from the code that the script will define them with."""
        ops = dict.fromkeys(step.op for program in snippet.programs for step in program.steps)
        if launches.needs_interpreter(ops) and not self._env:
            self._env = {"TRITON_INTERPRET": "1"}
            self._end_worker()
        if self._worker is None:
            target = f"{running.__file__}:run_snippet"
            spec = Process(target, env=self._env, timeout=SECONDS_TO_RUN)
            self._worker = self._stack.enter_context(start_worker("trial", spec))
            self._worker.call("apply", running.warm_up)
        self._worker.timeout = SECONDS_TO_RUN
        for op in ops:
            code = kernels.registrations([op], compiled=snippet.runner is not None)
            if code and code not in self._registered:
                if problem := self._worker.call("apply", running.register_op, str(op), code):
                    raise Unshrinkable(f"a fresh process cannot define the op {op}: {problem}")
                self._registered.add(code)
        return self._worker
