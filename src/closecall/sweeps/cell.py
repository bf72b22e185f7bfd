"""One cell: build its case, and reach a verdict without the experiments that locate a fault."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from closecall.comparison.arguments import make_options
from closecall.comparison.cases import bind_case
from closecall.judge.comparison import judge_pair
from closecall.judge.driver import drive
from closecall.report.lines import headline
from closecall.report.report import Report, finding_of
from closecall.sweeps import payload
from closecall.sweeps.conditions.axes import Spot
from closecall.sweeps.conditions.outcomes import CRASHED, HUNG, RAISED, Outcome, Remarks
from closecall.sweeps.payload import Setup
from closecall.sweeps.sides import build_case, job_of, open_candidate, open_here
from closecall.sweeps.switches import has_gradients, laid_out, switched
from closecall.types.coverage import Coverage
from closecall.types.errors import Error
from closecall.types.finding import Finding
from closecall.types.roles import ROLES
from closecall.workers.worker import WorkerDied, WorkerHung


def failure(error: BaseException) -> Outcome:
    if isinstance(error, WorkerDied | WorkerHung):
        return Outcome(HUNG if isinstance(error, WorkerHung) else CRASHED, str(error))
    known = isinstance(error, Error)
    return Outcome(RAISED, str(error) if known else f"{type(error).__name__}: {error}")


def run_in_worker(spot: Spot, in_its_env: bool = False) -> Outcome:
    payload.forget_compiled_code()
    return run_cell(payload.received[1], spot, in_its_env)


def run_cell(setup: Setup, spot: Spot, in_its_env: bool = False) -> Outcome:
    remarks = Remarks()
    try:
        with build_case(setup, spot) as case:
            study, verb, arguments = bind_case(case)
            if study == "compare":
                report = Report(_compare(setup, spot, arguments, remarks))
            elif setup.grid.env(spot) != setup.grid.env(None) and not in_its_env:
                return _run_under_its_env(spot)
            else:
                with _as_a_whole(setup, spot, study, arguments, remarks):
                    report = verb(**arguments)
    except (Exception, SystemExit) as error:
        return failure(error)
    finding = finding_of(report)
    coverage = finding.coverage | Coverage(skipped=tuple(remarks.skipped))
    return Outcome(
        str(finding.verdict),
        headline(finding) + (f" Cause: {finding.cause}" if finding.cause else ""),
        finding.passed,
        finding.culprit,
        notes=(*remarks.notes, *(gap.what for gap in coverage.gaps)),
        scope=coverage.scope,
        skipped=coverage.skipped,
    )


def _compare(setup: Setup, spot: Spot, arguments: dict[str, Any], remarks: Remarks) -> Finding:
    job, usual = job_of(arguments), setup.grid.settings(None)
    backward = arguments["backward"]
    if not (has_gradients(usual) and has_gradients(setup.grid.settings(spot))):
        backward = False
    options = make_options(
        backward=backward, names=arguments["names"], min_effect=arguments["min_effect"]
    )
    with (
        open_here(setup, ROLES[0], arguments["reference"], job, usual, remarks) as reference,
        open_candidate(setup, spot, arguments["candidate"], job, remarks) as candidate,
    ):
        return drive(judge_pair((reference, candidate), options))


@contextlib.contextmanager
def _as_a_whole(
    setup: Setup, spot: Spot, study: str, arguments: dict[str, Any], remarks: Remarks
) -> Iterator[None]:
    """Only `compare` runs its sides apart. Any other study runs under the cell's settings."""
    settings = setup.grid.settings(spot)
    if setup.grid.first and study not in ("runs", "audit"):
        remarks.skipped.append(
            f"in a {study} study every side runs under the cell's {', '.join(setup.grid.first)}, "
            "so a change that they all share is not seen"
        )
    if "batches" in arguments:
        if settings.get("channels_last") or not settings.get("contiguous", True):
            arguments["batches"] = _LaidOut(arguments["batches"], settings, remarks.skipped)
    else:
        given = arguments["args"], arguments["kwargs"]
        arguments["args"], arguments["kwargs"] = laid_out(given, settings, remarks.skipped)
    if not has_gradients(settings) and "backward" in arguments:
        arguments["backward"] = False
    with switched(settings):
        yield


@dataclass(frozen=True)
class _LaidOut:
    batches: Any
    settings: dict[str, Any]
    skipped: list[str]

    def __iter__(self) -> Iterator[Any]:
        return (laid_out(batch, self.settings, self.skipped) for batch in self.batches)


def _run_under_its_env(spot: Spot) -> Outcome:
    packed, setup = payload.received
    with payload.worker_with(packed, "cell", setup.grid.env(spot)) as lease:
        lease.worker.timeout = setup.timeout
        outcome: Outcome = lease.worker.call("apply", run_in_worker, spot, True)
    return outcome
