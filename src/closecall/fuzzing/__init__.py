"""From one example, a search for the input on which two sides part."""

import contextlib
import math
import numbers
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from typing import Any

from closecall.backends.jax.arguments import with_tensors
from closecall.comparison.cases import bind_case
from closecall.fuzzing import runner
from closecall.fuzzing.example import Example
from closecall.fuzzing.findings import conclude
from closecall.fuzzing.search import Search
from closecall.fuzzing.variations import Variation, applied
from closecall.report.report import Report
from closecall.sweeps import payload
from closecall.sweeps.dispatch import check_executor
from closecall.sweeps.pool import end_workers
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding

# Some hundred trials of a small kernel, and short enough to wait for.
BUDGET = 60.0


class FuzzReport(Report):
    """A `Report` on the smallest variation that fails, or on all that passed."""

    def __init__(self, finding: Finding, search: Search) -> None:
        super().__init__(finding)
        self._example, self._failure = search.example, search.failure

    @property
    def condition(self) -> str | None:
        """When it fails, in words. None if nothing failed, or the example itself did."""
        return (self._failure and self._failure.words) or None

    @property
    def variation(self) -> Variation | None:
        """The changes to the example that make it fail."""
        return self._failure.variation if self._failure else None

    @contextlib.contextmanager
    def case(self) -> Iterator[dict[str, Any]]:
        """The arguments of `compare` that reproduce the failure.

            with report.case() as case:
                print(closecall.compare(**case))

        If the failure needs other weights, the sides hold those until the block ends.
        """
        if self._failure is None:
            raise Error("No variation failed, so there is no case to reproduce.")
        with applied(self._example, self._failure.variation) as varied:
            yield dict(varied.case)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"condition": self.condition}


def fuzz(
    reference: Any,
    candidate: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float = BUDGET,
    executor: Executor | None = None,
    isolate: bool = True,
    **options: Any,
) -> FuzzReport:
    """Vary the sizes, layouts, values and weights of one example until the sides part.

        report = closecall.fuzz(torch_softmax, my_softmax, (x,))
        report.condition  # "the last size of args[0] is not a multiple of 32"

    Args:
        budget: Seconds to search for. It stops sooner if it has tried all that it planned.
        executor: Runs trials side by side, as in `sweep`.
        isolate: Run trials in a worker process, so that a crash or a hang is a finding.
        options: Those of `compare`. `seed` also seeds the variations.
    """
    if payload.unpacking:
        raise Error('It starts a search as it loads. Put that under `if __name__ == "__main__":`.')
    if (
        isinstance(budget, bool)
        or not isinstance(budget, numbers.Real)
        or not 0 < budget < math.inf
    ):
        raise Error(f"budget is {budget!r}. Give a number of seconds above 0.")
    check_executor(executor)
    if executor and not isolate:
        raise Error("executor= runs trials in other processes. Leave isolate=False out.")
    given = {"reference": reference, "candidate": candidate, "args": args, "kwargs": kwargs}
    example = make_example(given | options)
    packed, skipped = None, list[str]()
    try:
        packed = runner.pack(example) if isolate else None
    except Exception as error:
        problem = f"cannot be sent to a worker ({error})"
        if executor:
            raise Error(f"The sides {problem}. Define them in an importable module.") from error
        skipped.append(f"crashes and hangs: the sides {problem}, so they ran in this process")
    search = Search(example, runner.Runner(example, packed, executor, float(budget)), float(budget))
    try:
        search.run()
    finally:
        end_workers(example.token)
    return FuzzReport(conclude(search).covering(Coverage(skipped=tuple(skipped))), search)


def make_example(given: object) -> Example:
    """From the arguments of `compare`."""
    study, _, case = bind_case(given)
    if study != "compare":
        raise Error(f"The case asks for study {study!r}. Only a pair for compare can be fuzzed.")
    token = uuid.uuid4().hex
    job = with_tensors(Example(token, case).job)
    return Example(token, {**case, "args": job.args, "kwargs": dict(job.kwargs)})
