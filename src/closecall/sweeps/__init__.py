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
from closecall.sweeps.conditions.axes import Spot, grid_size
from closecall.sweeps.conditions.outcomes import Outcome, Remarks, worst_label
from closecall.sweeps.conditions.search import Survey, search
from closecall.sweeps.dispatch import Dispatcher, check_executor
from closecall.sweeps.grid import make_grid
from closecall.sweeps.journal import Journal, open_journal
from closecall.sweeps.payload import Payload, Setup
from closecall.sweeps.pool import end_workers
from closecall.sweeps.result import Sweep
from closecall.types.errors import Error
from closecall.types.wording import count

# Ten times a cold compile of a model, so that only a hang reaches it.
TIMEOUT = 600.0
# Minutes for a small function, and a night for a model that takes seconds.
MAX_CELLS = 10_000


def sweep(
    case: Callable[..., Mapping[str, Any]],
    axes: Mapping[str, Iterable[Any]] | None = None,
    *,
    env: Mapping[str, Iterable[Any]] | None = None,
    executor: Executor | None = None,
    resume: str | os.PathLike[str] | None = None,
    timeout: float | None = TIMEOUT,
    isolate: bool = True,
    max_cells: int = MAX_CELLS,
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
        max_cells: If a sample of the grid shows no fault, a grid of up to this many cells is run
            whole. A larger one is then inconclusive.
    """
    if payload.unpacking:
        raise Error('It starts a sweep as it loads. Put that under `if __name__ == "__main__":`.')
    if timeout is not None and not (
        isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf
    ):
        raise Error(f"timeout is {timeout!r}. Give a number of seconds above 0, or None.")
    if not isinstance(max_cells, numbers.Integral) or max_cells < 1:
        raise Error(f"max_cells is {max_cells!r}. Give a whole number from 1 up.")
    check_executor(executor)
    setup = Setup(uuid.uuid4().hex, case, make_grid(case, axes, env), timeout and float(timeout))
    remarks = Remarks()
    dispatcher = Dispatcher(setup, _packed(setup, isolate, executor is not None, remarks), executor)
    try:
        with open_journal(setup, resume) as journal, Progress() as progress:
            runner = _Runner(dispatcher, journal, progress)
            survey = runner.survey(int(max_cells))
    finally:
        end_workers(setup.token)
    if runner.recalled:
        remarks.notes.append(f"{count(runner.recalled, 'cell')} came from {resume}")
    return Sweep(setup.grid, runner.outcomes, survey, remarks)


def _packed(setup: Setup, isolate: bool, has_executor: bool, remarks: Remarks) -> Payload | None:
    needs_worker = has_executor or bool(setup.grid.variables)
    if not isolate:
        if needs_worker:
            raise Error("env= and executor= run cells in other processes. Leave isolate=False out.")
        return None
    try:
        packed = payload.make_payload(setup)
    except Exception as error:
        problem = f"cannot be sent to a worker ({error})"
        if needs_worker:
            raise Error(
                f"The case {problem}. Build what it uses inside it, or in an importable module."
            ) from error
        note = f"the case {problem}, so its cells ran in this process, with no time limit"
        remarks.notes.append(note)
        return None
    if setup.grid.variables and _travels_whole(setup.case):
        remarks.skipped.append(
            "the case is not in a module that a worker can import, so what was computed outside "
            "case() was not computed again under each environment"
        )
    return packed


def _travels_whole(case: Any) -> bool:
    nested = "<" in getattr(payload.unbound(case), "__qualname__", "<")
    return nested or payload.home_of(case) in payload.unimportable_modules()


class _Runner:
    """Runs the points that the search asks for: one cell for each seed."""

    def __init__(self, dispatcher: Dispatcher, journal: Journal, progress: Progress) -> None:
        self._dispatcher, self._journal, self._progress = dispatcher, journal, progress
        self._grid = dispatcher.setup.grid
        self._tally: Counter[str] = Counter()
        self.outcomes: dict[Spot, Outcome] = {}
        self.recalled = 0

    def survey(self, max_cells: int) -> Survey:
        def must_finish() -> bool:
            """A sample can show a fault, but only the whole grid can show that there is none."""
            passed = all(outcome.passed for outcome in self.outcomes.values())
            return passed and grid_size(self._grid.axes) <= max_cells

        axes = self._grid.axes[:-1] if self._grid.seeded else self._grid.axes
        return search(axes, self._labels, must_finish)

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
