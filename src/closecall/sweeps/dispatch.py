"""Where cells run: in this process, in a worker of it, or in a worker of an executor's."""

import concurrent.futures
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

from closecall.sweeps.cell import failure, run_cell, run_in_worker
from closecall.sweeps.conditions.axes import Spot
from closecall.sweeps.conditions.outcomes import Outcome
from closecall.sweeps.payload import SECONDS_TO_START, Payload, Setup, worker_with
from closecall.types.errors import Error
from closecall.workers.worker import WorkerDied, WorkerHung

# After one of these, every later call on that GPU context fails too.
_STICKY_ERRORS = ("CUDA error", "HIP error", "Triton Error [CUDA]")


def is_sticky(message: str) -> bool:
    return any(words in message for words in _STICKY_ERRORS)


def check_executor(executor: object) -> None:
    if executor is not None and not isinstance(executor, Executor):
        raise Error(
            f"executor is a {type(executor).__name__}. Give a concurrent.futures.Executor; "
            "Dask's is client.get_executor()."
        )


@dataclass(frozen=True)
class Dispatcher:
    setup: Setup
    # None where cells run in this process.
    payload: Payload | None
    executor: Executor | None

    def run(self, spots: Sequence[Spot]) -> Generator[tuple[Spot, Outcome], None, None]:
        """Yields each cell as soon as it has finished."""
        spots = sorted(spots, key=lambda spot: repr(self.setup.grid.env(spot)))
        if self.payload is None:
            yield from ((spot, run_cell(self.setup, spot)) for spot in spots)
        elif self.executor is None:
            yield from ((spot, run_isolated(*self._task(self.payload, spot))) for spot in spots)
        else:
            yield from self._run_on(self.executor, self.payload, spots)

    def _task(
        self, payload: Payload, spot: Spot
    ) -> tuple[Payload, Mapping[str, str | None], Spot, float | None]:
        grid, timeout = self.setup.grid, self.setup.timeout
        if timeout is not None and grid.env(spot) != grid.env(None):
            # The cell may have to start its candidate's worker.
            timeout += SECONDS_TO_START
        return payload, grid.env(None), spot, timeout

    def _run_on(
        self, executor: Executor, payload: Payload, spots: Sequence[Spot]
    ) -> Iterator[tuple[Spot, Outcome]]:
        futures = {}
        try:
            for spot in spots:
                futures[executor.submit(run_isolated, *self._task(payload, spot))] = spot
            for future in concurrent.futures.as_completed(futures):
                yield futures[future], future.result()
        except Error:
            raise
        except Exception as error:
            # User code runs a process further down, so this is no cell's doing.
            raise Error(
                f"The executor failed: {type(error).__name__}: {error}. "
                "With resume=, a new sweep goes on from the cells that had finished."
            ) from error
        finally:
            for future in futures:
                future.cancel()


def run_isolated(
    payload: Payload, env: Mapping[str, str | None], spot: Spot, timeout: float | None
) -> Outcome:
    """Even under an executor: its threads share torch's flags, and it cannot end a hung task."""
    try:
        with worker_with(payload, "cell", env) as lease:
            lease.worker.timeout = timeout
            outcome: Outcome = lease.worker.call("apply", run_in_worker, spot)
            lease.reusable = not is_sticky(outcome.summary)
            return outcome
    except (WorkerDied, WorkerHung) as error:
        return failure(error)
