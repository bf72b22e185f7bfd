"""One case, over a grid of conditions."""

import contextlib
import math
import numbers
import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from closecall.host.progress import Progress
from closecall.sweeps import payload
from closecall.sweeps.conditions.axes import Spot
from closecall.sweeps.conditions.outcomes import Outcome, worst_label
from closecall.sweeps.conditions.search import Survey, search
from closecall.sweeps.dispatch import Dispatcher
from closecall.sweeps.grid import make_grid
from closecall.sweeps.journal import Journal, open_journal
from closecall.sweeps.payload import Parcel, Setup
from closecall.sweeps.pool import end_workers
from closecall.sweeps.result import Sweep
from closecall.types.errors import Error
from closecall.types.wording import count

# Ten times a cold compile of a model, so that only a hang reaches it.
TIMEOUT = 600.0


def sweep(
    case: Callable[..., Mapping[str, Any]],
    axes: Mapping[str, Iterable[Any]] | None = None,
    *,
    env: Mapping[str, Iterable[Any]] | None = None,
    executor: Executor | None = None,
    resume: str | os.PathLike[str] | None = None,
    timeout: float | None = TIMEOUT,
    isolate: bool = True,
) -> Sweep:
    """Run a case over a grid, and state the condition under which each verdict occurs.

        result = closecall.sweep(case, {"size": range(1, 201), "bias": [True, False]})
        result.conditions  # {"different": "size >= 83 and not bias", "identical": ...}

    Args:
        case: Takes a value of each axis by keyword, and returns a dict of a verb's arguments.
        axes: Name -> values. An axis named `seed` gives a rate. See also `closecall.switches`.
        env: Environment variable -> values, where None unsets it. The candidate runs in a fresh
            process under each, and the reference under the first.
        executor: Runs cells side by side. Dask's is `client.get_executor()`.
        resume: A file that keeps each finished cell, and that a later sweep goes on from.
        timeout: Seconds after which a cell counts as hung. None waits for ever.
        isolate: Run cells in a worker process, so that a crash or a hang ends only that cell.
    """
    if payload.unpacking:
        raise Error('It starts a sweep as it loads. Put that under `if __name__ == "__main__":`.')
    if timeout is not None and not (
        isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf
    ):
        raise Error(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
    if executor is not None and not isinstance(executor, Executor):
        raise Error(
            f"executor is a {type(executor).__name__}. Give a concurrent.futures.Executor; "
            "Dask's is client.get_executor()."
        )
    setup = Setup(uuid.uuid4().hex, case, make_grid(case, axes, env), timeout and float(timeout))
    notes: list[str] = []
    dispatcher = Dispatcher(setup, _packed(setup, isolate, executor is not None, notes), executor)
    try:
        with open_journal(setup, resume) as journal, Progress() as progress:
            runner = _Runner(dispatcher, journal, progress)
            survey = runner.survey()
    finally:
        end_workers(setup.token)
    if runner.recalled:
        notes.append(f"{count(runner.recalled, 'cell')} came from {resume}")
    return Sweep(setup.grid, runner.outcomes, survey, notes)


def _packed(setup: Setup, isolate: bool, has_executor: bool, notes: list[str]) -> Parcel | None:
    needs_worker = has_executor or bool(setup.grid.variables)
    if not isolate:
        if needs_worker:
            raise Error("env= and executor= run cells in other processes. Leave isolate=False out.")
        return None
    try:
        packed = payload.make_parcel(setup)
    except Exception as error:
        problem = f"cannot be sent to a worker ({error})"
        if needs_worker:
            raise Error(
                f"The case {problem}. Build what it uses inside it, or in an importable module."
            ) from error
        notes.append(f"the case {problem}, so its cells ran in this process, with no time limit")
        return None
    if setup.grid.variables and _travels_whole(setup.case):
        notes.append(
            "the case is not in a module that a worker can import, so what was computed outside "
            "case() was not computed again under each environment"
        )
    return packed


def _travels_whole(case: Any) -> bool:
    nested = "<" in getattr(payload.unbound(case), "__qualname__", "<")
    return nested or payload.home_of(case) in payload.unimportable_modules()


class _Runner:
    """The loop between the search, which asks for points, and the cells, one for each seed."""

    def __init__(self, dispatcher: Dispatcher, journal: Journal, progress: Progress) -> None:
        self._dispatcher, self._journal, self._progress = dispatcher, journal, progress
        self._grid = dispatcher.setup.grid
        self._tally: Counter[str] = Counter()
        self.outcomes: dict[Spot, Outcome] = {}
        self.recalled = 0

    def survey(self) -> Survey:
        inquiry = search(self._grid.axes[:-1] if self._grid.seeded else self._grid.axes)
        try:
            points = next(inquiry)
            while True:
                points = inquiry.send(self._labels(points))
        except StopIteration as finished:
            survey: Survey = finished.value
            return survey

    def _labels(self, points: Sequence[Spot]) -> list[str]:
        seeds = [(at,) for at in range(len(self._grid.axes[-1]))] if self._grid.seeded else [()]
        spots = [point + seed for point in points for seed in seeds]
        planned = len(self.outcomes) + len(spots)
        for spot in spots:
            if outcome := self._journal.recall(spot):
                self.recalled += 1
                self._add(spot, outcome, planned)
        waiting = [spot for spot in spots if spot not in self.outcomes]
        with contextlib.closing(self._dispatcher.run(waiting)) as finished:
            for spot, outcome in finished:
                self._journal.record(spot, outcome)
                self._add(spot, outcome, planned)
        return [worst_label(self.outcomes[at + seed].label for seed in seeds) for at in points]

    def _add(self, spot: Spot, outcome: Outcome, planned: int) -> None:
        self.outcomes[spot] = outcome
        self._tally[outcome.label] += 1
        seen = ", ".join(f"{number:,} {label}" for label, number in self._tally.items())
        self._progress.say(f"cell {len(self.outcomes):,} of {planned:,} planned: {seen}")
