"""One side, many calls."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from closecall.backends.registry import open_side
from closecall.comparison.arguments import make_job
from closecall.judge.driver import drive
from closecall.repeatability.remedies import with_remedies, with_warnings
from closecall.repeatability.verdict import judge_runs
from closecall.report.report import Report
from closecall.types.errors import Error
from closecall.types.finding import Verdict


def compare_runs(
    side: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    runs: int = 10,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    seed: int = 0,
) -> Report:
    """Tell whether one side repeats itself; if not, at which op, why, and which switch fixes it.

        print(closecall.compare_runs(model, (x,)))

    Each of the `runs` starts from the same inputs, state and seed. A racing sum is `rounding`.
    An unseeded generator, leaked state or unwritten memory is `different`.
    The other options are those of `compare`.
    """
    if not isinstance(runs, numbers.Integral) or runs < 2:
        raise Error(f"runs is {runs!r}. Give a whole number from 2 up.")
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    with open_side("side", side, job) as opened:
        inquiry = judge_runs(
            opened, int(runs), backward, may_train=not isinstance(side, torch.nn.Module)
        )
        finding, tally, try_switches = drive(inquiry)
        # This process's switches reach no other process and no other runtime.
        if callable(side) or isinstance(side, torch.export.ExportedProgram):
            if try_switches:
                finding = with_remedies(finding, tally, opened)
            elif finding.verdict is Verdict.IDENTICAL:
                finding = with_warnings(finding, tally, opened)
    return Report(finding)
