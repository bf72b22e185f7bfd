"""What a precision should cost a model, by the control of the judge."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from torch import Tensor

from closecall.backends.registry import open_side
from closecall.comparison.arguments import make_job
from closecall.judge.driver import drive
from closecall.judge.rulings import TOO_BLUNT
from closecall.judge.steps.measuring import Measured
from closecall.judge.steps.outputs import control_outputs, measure_outputs
from closecall.language_models import running
from closecall.language_models.loading import Model
from closecall.measure import sizes
from closecall.quantisation.codes import NAMED
from closecall.quantisation.grid import Grid
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict
from closecall.types.precision import BFLOAT16, Precision
from closecall.types.steps import Rounding
from closecall.types.trace import Side
from closecall.types.wording import size

# What engines compute in unless they are told otherwise.
DEFAULT_PRECISION = BFLOAT16
# The finest groups in common use, as in GGUF's formats.
_GROUP = (1, 32)
_SHARPER = "compare the model's own files, which are judged step by step"

# A function of the module.
Results = Callable[..., Mapping[str, Tensor]]


def rounding_of(precision: Precision, arithmetic: Precision = DEFAULT_PRECISION) -> Rounding:
    """`arithmetic` is what an engine computes in if its weights are quantised."""
    if codes := NAMED.get(precision.name):
        return Rounding(arithmetic, Grid(codes, _GROUP).nearest)
    return Rounding(precision)


def control_logits(
    model: Model, ids: Tensor, rounding: Rounding, kept: int = running.KEPT
) -> Tensor:
    with _opened(model, partial(running.full_pass, ids=ids, kept=kept)) as side:
        (logits,) = drive(control_outputs(side, rounding)).values()
    return logits[0]


def measure_logprobs(
    model: Model, results: Results, given: Mapping[str, Tensor], rounding: Rounding
) -> list[Measured]:
    """`results` computes, from the module, the log-probabilities that `given` holds."""
    with _opened(model, results) as side:
        outputs = {f"output.{name}": values for name, values in given.items()}
        return drive(measure_outputs(side, outputs, rounding))


@contextlib.contextmanager
def _opened(model: Model, function: Callable[..., object]) -> Iterator[Side]:
    job = make_job((), {}, loss=None, select=None, backward=False, seed=0)
    with open_side(model.role, partial(function, model.module), job) as side:
        yield side


def in_nats(measured: Measured, precision: Precision) -> Finding:
    """A gap in a log-probability is a relative one in the probability, so that is the measure."""
    error, expected = rms(measured.gap), rms(measured.noise)
    limit = measured.limit * rms(measured.exact)
    told = (
        f"log-probabilities are off by {size(error)}, where {precision} explains {size(expected)}"
    )
    if measured.failed:
        if error <= limit:
            worst = size(float(measured.gap.max()))
            told = f"a log-probability is off by {worst}, far beyond the noise"
        advice = ("if the candidate is quantised, say how, as with --precision int4",)
        return Finding(
            verdict=Verdict.DIFFERENT, summary="", cause=told, advice=advice * precision.rounds
        )
    blunt = Gap(f"{precision} noise could hide a bug of {limit:.1f} nats", _SHARPER)
    coarse = precision.is_half or not precision.rounds
    return Finding(
        verdict=Verdict.ROUNDING,
        summary=f"As close as {precision} leads one to expect.",
        detection_limit=limit,
        advice=(f"to see smaller bugs, {_SHARPER}",) * (coarse and limit <= TOO_BLUNT),
        coverage=Coverage(gaps=(blunt,) * (limit > TOO_BLUNT)),
    )


def rms(values: Tensor) -> float:
    return float(sizes.norm(values) / values.numel() ** 0.5)
