"""Trials in workers, within the budget. The workers and the executors are those of `sweep`."""

import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

from closecall.fuzzing import trials
from closecall.fuzzing.example import NO_GRID, Example
from closecall.fuzzing.survey import Survey, survey
from closecall.fuzzing.trials import Outcome, Status
from closecall.fuzzing.variations import Variation
from closecall.sweeps import payload
from closecall.sweeps.dispatch import is_sticky
from closecall.sweeps.payload import Payload, Setup
from closecall.sweeps.pool import Lease
from closecall.types.errors import Error
from closecall.workers.worker import WorkerDied, WorkerHung

T = TypeVar("T")

# A trial hangs if it takes this many times as long as expected, and at least this many seconds.
_SLOWER, _PATIENCE = 10, 10.0


class _Given:
    """The example as a sweep's case. The candidate's module is the one that a worker imports."""

    def __init__(self, example: Example) -> None:
        self.token, self.case = example.token, example.case
        self.__module__ = payload.home_of(example.case["candidate"])

    def __call__(self) -> Example:
        return Example(self.token, self.case)


def pack(example: Example) -> Payload:
    return payload.make_payload(Setup(example.token, _Given(example), NO_GRID, _PATIENCE))


class Runner:
    """Without `packed`, trials run in this process, where nothing can end one."""

    def __init__(
        self, example: Example, packed: Payload | None, executor: Executor | None, budget: float
    ) -> None:
        self._example, self._packed, self._executor = example, packed, executor
        self._deadline = time.monotonic() + budget
        # What the example took.
        self._pace = 0.0
        self.survey: Survey

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def start(self) -> Outcome:
        """Survey the example and judge it. That is done even if it takes more than the budget."""
        seconds = max(self.seconds_left, payload.SECONDS_TO_START)
        try:
            self.survey = self._result(self._submit(_survey, seconds))
        except (WorkerDied, WorkerHung) as error:
            raise Error(f"The reference did not survive a change of sizes. {error}") from error
        outcome: Outcome = self._result(self._submit(_trial, self.survey, (), seconds, seconds * 2))
        self._pace = outcome.seconds
        return outcome

    def run(self, variation: Variation, growth: float = 1.0) -> Outcome:
        return next(self.run_all([(variation, growth)]))

    def run_all(self, trials: Iterable[tuple[Variation, float]]) -> Generator[Outcome, None, None]:
        """The outcomes in the order given. An executor works ahead."""

        def submit(variation: Variation, growth: float) -> Any:
            patience = max(_PATIENCE, _SLOWER * self._pace * max(growth, 1.0))
            if self.seconds_left <= 0:
                return lambda: Outcome(Status.UNFINISHED)
            return self._submit(
                _trial, self.survey, variation, self.seconds_left, patience, stack=stack
            )

        with contextlib.ExitStack() as stack:
            pending = (submit(*trial) for trial in trials)
            for result in list(pending) if self._executor else pending:
                try:
                    yield self._result(result, max(self.seconds_left, 0.0))
                except TimeoutError:
                    yield Outcome(Status.UNFINISHED)

    def _submit(
        self, task: Callable[..., T], *arguments: Any, stack: contextlib.ExitStack | None = None
    ) -> Any:
        where = self._packed or self._example
        if not self._executor:
            return functools.partial(task, where, *arguments)
        future = self._executor.submit(task, where, *arguments)
        if stack:
            stack.callback(future.cancel)
        return future

    def _result(self, pending: Any, timeout: float | None = None) -> Any:
        if not isinstance(pending, concurrent.futures.Future):
            return pending()
        try:
            return pending.result(timeout)
        except (Error, TimeoutError):
            raise
        except Exception as error:
            raise Error(f"The executor failed: {type(error).__name__}: {error}.") from error


@contextlib.contextmanager
def _calls(where: Payload | Example) -> Iterator[Callable[..., Any]]:
    """Yields `call(seconds, function, *arguments)`, which passes the example first."""
    if isinstance(where, Example):
        yield lambda _, function, *arguments: function(where, *arguments)
        return

    def call(lease: Lease, seconds: float, *task: Any) -> Any:
        lease.worker.timeout = seconds
        returned = lease.worker.call("apply", _with_example, *task)
        cause = returned.finding.cause if getattr(returned, "finding", None) else None
        lease.reusable &= not is_sticky(cause or getattr(returned, "reason", None) or "")
        return returned

    with payload.worker_with(where, "trial", {}) as lease:
        yield functools.partial(call, lease)


def _with_example(function: Callable[..., T], *arguments: Any) -> T:
    return function(payload.received[1].case(), *arguments)


def _survey(where: Payload | Example, seconds: float) -> Survey:
    with _calls(where) as call:
        found: Survey = call(seconds, survey)
    return found


def _trial(
    where: Payload | Example, found: Survey, variation: Variation, seconds: float, patience: float
) -> Outcome:
    """The reference runs first, so whatever crashes or hangs afterwards is the candidate."""
    deadline, admitted, limit = time.monotonic() + seconds, False, 0.0
    try:
        with _calls(where) as call:
            if (limit := min(patience, deadline - time.monotonic())) <= 0:
                return Outcome(Status.UNFINISHED)
            scales = call(limit, trials.admit, found, variation)
            if isinstance(scales, Outcome):
                return scales
            admitted, limit = True, max(min(patience, deadline - time.monotonic()), 0.01)
            outcome: Outcome = call(limit, trials.judge, found, variation, scales)
            return outcome
    except (WorkerDied, WorkerHung) as error:
        if isinstance(error, WorkerHung) and limit < patience:
            return Outcome(Status.UNFINISHED)
        return trials.crashed(error) if admitted else Outcome(Status.OUTSIDE, reason=str(error))
