"""Quantised models: is the damage what the format should cost, or a bug?

`layers` holds each weight against its original, and `steps` each layer's real output against its
own real input. The one judge compares the rest of the code, with the original weights put back.
`verdict` joins the three.
"""

import dataclasses
from collections.abc import Callable

from closecall.backends.job import Job
from closecall.backends.quantised import modules, onnx_files
from closecall.backends.quantised.model import QuantisedModel
from closecall.backends.quantised.verdict import judge_quantised, judge_unread
from closecall.backends.trial import Trial
from closecall.quantisation.codes import NAMED
from closecall.types.finding import Finding
from closecall.types.roles import ROLES

# Each gives None for a side that is not quantised, or not of its kind.
OPENERS: tuple[Callable[[str, object, Job], QuantisedModel | None], ...] = (
    modules.try_open,
    onnx_files.try_open,
)


def try_judge(trial: Trial) -> Finding | None:
    reference, candidate = (
        next(filter(None, (opener(role, given, trial.job) for opener in OPENERS)), None)
        for role, given in zip(ROLES, trial.given, strict=True)
    )
    declared = NAMED.get(str(trial.options.precision))
    if not (reference or candidate or declared):
        return None
    if declared:
        trial = dataclasses.replace(
            trial, options=dataclasses.replace(trial.options, precision=None)
        )
    models = [model for model in (reference, candidate) if model]
    files = [model.stored_format for model in models if model.stored_format]
    unread = next(filter(None, (model.unread for model in models)), None)
    if len(files) == 2 and (files[0] == files[1] or all(model.unread for model in models)):
        # In one format, codes and scales are state like any other, and must be equal.
        return trial.judge_as_given()
    if unread:
        return judge_unread(trial, unread)
    finding = judge_quantised(trial, (reference, candidate), declared)
    damage, all_files = finding.damage, files and len(files) == len(models)
    if not finding.passed and all_files and damage and damage.error < damage.expected_error / 2:
        # The other side seems to round in the same way, as after quantisation-aware training.
        return trial.judge_as_given()
    return finding
