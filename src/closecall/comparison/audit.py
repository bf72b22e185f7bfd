"""One side against exact maths."""

from collections.abc import Callable, Mapping
from typing import Any

from closecall.backends.registry import open_side
from closecall.comparison.arguments import make_job
from closecall.judge.audit import audit_side
from closecall.judge.driver import drive
from closecall.report.report import Report


def audit(
    side: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    seed: int = 0,
) -> Report:
    """Rank the places where one model loses digits or overflows in its dtype.

        print(closecall.audit(model.half(), (x.half(),)))

    The options are those of `compare`.
    """
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    with open_side("model", side, job) as opened:
        return Report(drive(audit_side(opened, backward=backward)))
