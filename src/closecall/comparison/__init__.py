"""Two sides, one call."""

from collections.abc import Callable, Mapping
from typing import Any

from closecall.align.names import Names
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_job, make_options
from closecall.report.report import Report
from closecall.types.errors import Error
from closecall.types.finding import Verdict

_ALLOWED = {
    "identical": {Verdict.IDENTICAL},
    "rounding": {Verdict.IDENTICAL, Verdict.ROUNDING},
    "imprecise": {Verdict.IDENTICAL, Verdict.ROUNDING, Verdict.IMPRECISE},
}


def compare(
    reference: Any,
    candidate: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    precision: Any = None,
    seed: int = 0,
) -> Report:
    """Tell whether two computations differ by rounding or by a bug, and where that starts.

        report = closecall.compare(model, ported_model, (x,))

    Args:
        reference: A module, any other callable, or a TorchScript or exported model.
        candidate: The side that should agree with it.
        args: Positional arguments for both sides; a bare tensor is one argument.
        kwargs: Keyword arguments for both sides.
        loss: Result -> scalar to differentiate. By default every output gets a random cotangent.
        select: Result -> the part that matters. It is applied before `loss`.
        backward: Whether to compare gradients. By default, where both sides have them.
        names: Candidate name -> reference name, for tensors or whole modules.
        min_effect: Other maths below this multiple of the rounding noise sets `passed`.
        precision: What the candidate computes in, if that cannot be read from it: a dtype, or a
            name such as "bfloat16" or "int4".
        seed: Seeds the sides' random draws and the cotangents.
    """
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    options = make_options(
        backward=backward, names=names, min_effect=min_effect, precision=precision
    )
    trial = Trial((reference, candidate), job, options)
    return Report(trial.diagnosed(trial.judge()))


def assert_same(
    reference: Any,
    candidate: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    allow: str = "rounding",
    **options: Any,
) -> Report:
    """`compare`, raising `AssertionError` with the report if the verdict is worse than `allow`.

    `allow` is "identical", "rounding" or "imprecise". An inconclusive report never passes.
    The exception holds the `Report` as `report`.
    """
    __tracebackhide__ = True
    check_allow(allow)
    return require(compare(reference, candidate, args, kwargs, **options), allow)


def check_allow(allow: object) -> None:
    if not isinstance(allow, str) or allow not in _ALLOWED:
        raise Error(f"allow is {allow!r}. Choose from: {', '.join(_ALLOWED)}.")


def require(report: Report, allow: str, *remarks: str) -> Report:
    __tracebackhide__ = True
    if report.verdict in _ALLOWED[allow] or (report.passed and allow != "identical"):
        return report
    if report.passed:
        remarks = (f"This fails because allow={allow!r}.", *remarks)
    failure = AssertionError("\n".join((str(report), *remarks)))
    vars(failure)["report"] = report
    raise failure
