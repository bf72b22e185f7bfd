"""The end-to-end test on log-probabilities, where a side shows only some of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from closecall.judge.accuracy import WITHIN_NOISE
from closecall.measure import sizes
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict
from closecall.types.precision import BFLOAT16, FLOAT32, Precision
from closecall.types.wording import size

# What engines compute in unless they are told otherwise.
DEFAULT_PRECISION = BFLOAT16
# In nats. A test that lets every probability be off by a factor of 20 has shown nothing.
_TOO_BLUNT = 3.0
_SHARPER = "a smaller bug would hide in this noise; compare the model's own files too"


class Picked(NamedTuple):
    """The log-probabilities of the same tokens, as three vectors."""

    reference: Tensor
    candidate: Tensor
    control: Tensor


def judge_picked(picked: Picked, precision: Precision) -> Finding:
    reference = picked.reference.double()
    gap, noise = (sizes.distance(reference, own) for own in (picked.candidate, picked.control))
    # Engines hand out float32, and sum a whole vocabulary in it.
    noise = noise.clamp(min=reference.abs().clamp(min=1) * 16 * FLOAT32.roundoff)
    error, expected = rms(gap), rms(noise)
    told = (
        f"log-probabilities are off by {size(error)}, where {precision} explains {size(expected)}"
    )
    if not sizes.excess(gap, noise, torch.ones_like(gap)) <= WITHIN_NOISE:
        if error <= WITHIN_NOISE * expected:
            told = f"a log-probability is off by {size(float(gap.max()))}, far beyond the noise"
        advice = ("if the candidate is quantised, say how, as with --precision int4",)
        return Finding(
            verdict=Verdict.DIFFERENT, summary="", cause=told, advice=advice * precision.rounds
        )
    limit = WITHIN_NOISE * expected
    blunt = Gap(f"{told}, in which a bug could not be seen", _SHARPER)
    return Finding(
        verdict=Verdict.ROUNDING,
        summary=f"As close as {precision} leads one to expect.",
        detection_limit=limit,
        advice=(_SHARPER,) * (precision.is_half or not precision.rounds),
        coverage=Coverage(gaps=(blunt,) * (limit > _TOO_BLUNT)),
    )


def rms(values: Tensor) -> float:
    return float(sizes.norm(values) / values.numel() ** 0.5)
