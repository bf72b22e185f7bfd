"""One trial, where it runs: is the variation in the reference's domain, and do the sides agree?"""

import time
from dataclasses import dataclass
from enum import StrEnum

from closecall.fuzzing.example import Example
from closecall.fuzzing.survey import Survey, is_distinct, not_finite, run_reference, scales_of
from closecall.fuzzing.variations import VALUES, Variation, applied
from closecall.shadow.triton import CONFIGURATIONS_SEEN
from closecall.sweeps import payload
from closecall.sweeps.dispatch import is_sticky
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, TensorFinding, Verdict
from closecall.types.precision import FLOAT32, precision_of
from closecall.types.trace import Key, Kind
from closecall.workers.worker import WorkerDied, WorkerHung

# A reference that is off by more than this share, and by more than this many roundings of its
# dtype, is no yardstick.
_INACCURATE, _ROUNDINGS = 0.01, 16
# Results this far below the example's own are what is left of a saturated function.
_NEGLIGIBLE = 2.0**-10


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    OUTSIDE = "outside the domain"
    REFUSED = "refused"
    UNDECIDED = "undecided"
    UNFINISHED = "not reached"


@dataclass(frozen=True)
class Outcome:
    status: Status
    finding: Finding | None = None
    # Why there is no verdict, or why a fault does not count.
    reason: str | None = None
    seconds: float = 0.0
    # The most configurations that an autotuner had to choose from without a GPU.
    configurations: int = 0


Scales = dict[Key, float]


def admit(example: Example, survey: Survey, variation: Variation) -> Outcome | Scales:
    """The size of each of the reference's results, or the reason to go no further."""
    payload.forget_compiled_code()
    with applied(example, variation) as varied:
        if not all(is_distinct(varied.inputs[name]) for name in survey.distinct):
            return Outcome(Status.OUTSIDE, reason="the reference writes one element twice")
        try:
            trace = run_reference(varied)
        except Error as error:
            return Outcome(Status.OUTSIDE, reason=str(error))
    if not_finite(trace) - survey.not_finite:
        return Outcome(Status.OUTSIDE, reason="the reference's results are not finite")
    return scales_of(trace)


def judge(example: Example, survey: Survey, variation: Variation, scales: Scales) -> Outcome:
    started, seen = time.monotonic(), list[int]()
    token = CONFIGURATIONS_SEEN.set(seen)
    try:
        with applied(example, variation) as varied:
            finding = varied.judged()
    except (WorkerDied, WorkerHung) as error:
        return crashed(error)
    except SideError as error:
        if is_sticky(str(error)):
            return crashed(error)
        if not variation:
            raise
        return Outcome(Status.REFUSED, reason=str(error))
    except Error as error:
        if not variation:
            raise
        return Outcome(Status.UNDECIDED, reason=str(error))
    finally:
        CONFIGURATIONS_SEEN.reset(token)
    status, reason = _status(finding, survey, variation, scales)
    return Outcome(status, finding, reason, time.monotonic() - started, max(seen, default=0))


def crashed(error: Error) -> Outcome:
    what = "hangs" if isinstance(error, WorkerHung) else "crashes"
    summary = f"The candidate {what}, where the reference gives a result."
    return Outcome(
        Status.FAILED, Finding(verdict=Verdict.DIFFERENT, summary=summary, cause=str(error))
    )


def _status(
    finding: Finding, survey: Survey, variation: Variation, scales: Scales
) -> tuple[Status, str | None]:
    if finding.passed:
        return Status.PASSED, None
    if finding.verdict is Verdict.INCONCLUSIVE:
        gaps = finding.coverage.gaps
        return Status.UNDECIDED, gaps[0].what if gaps else finding.cause or finding.summary
    failing = [t for t in finding.tensors if t.verdict is finding.verdict and t.kind != "state"]
    if not (variation and finding.tensors):
        return Status.FAILED, None
    # A fault in the values behind the results marks none of them.
    suspects = failing or [t for t in finding.tensors if t.difference]
    sound = [tensor for tensor in suspects if _is_computed_accurately(tensor)]
    if suspects and not sound:
        return Status.OUTSIDE, "the reference is not accurate there"
    extreme = any(change.aspect == VALUES for change in variation)

    def matters(tensor: TensorFinding) -> bool:
        key = Key(Kind(tensor.kind), tensor.name)
        own, usual = scales.get(key, 0.0), survey.scales.get(key, 0.0)
        return _matters(tensor, finding.verdict, usual / own if own else 0.0, extreme)

    if not sound or any(map(matters, sound)):
        return Status.FAILED, None
    return Status.PASSED, f"{finding.verdict}, by too little to matter"


def _is_computed_accurately(tensor: TensorFinding) -> bool:
    allowed = max(_INACCURATE, _ROUNDINGS * precision_of(tensor.dtype).roundoff)
    error = tensor.reference_error
    # A result that is zero in theory is all error, and yet it shows a candidate that is far off.
    return error is None or error <= allowed or (tensor.difference or 0) > _ROUNDINGS**2 * error


def _matters(tensor: TensorFinding, verdict: Verdict, usual: float, extreme: bool) -> bool:
    """`usual` is the size of the example's result over this one's.

    On extreme values, sound code differs in the last places of a result that has all but vanished:
    one softplus switches to `x` above 20, and another loses the digits of 1e-40. There, other maths
    counts above one rounding, and a loss of digits once half of them are gone.
    """
    roundoff = precision_of(tensor.dtype).roundoff or FLOAT32.roundoff
    if verdict is Verdict.DIFFERENT:
        effect = tensor.difference if tensor.exact_difference is None else tensor.exact_difference
        least = roundoff * max(1.0, usual * _NEGLIGIBLE) * extreme
    else:
        effect = tensor.candidate_error or tensor.difference
        least = (roundoff**0.5 if extreme else roundoff) * max(1.0, usual)
    return effect is None or not effect <= least
