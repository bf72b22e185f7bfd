"""Quantised models: is the damage what the format should cost, or a bug?

`layers` holds each weight against its original, and `steps` each layer's real output against its
own real input. The one judge compares the rest of the code, with the original weights put back.
`verdict` joins the three.
"""

import dataclasses
from collections.abc import Callable

from closecall.backends.job import Job
from closecall.backends.quantised import modules
from closecall.backends.quantised.model import QuantisedModel
from closecall.backends.quantised.verdict import judge_quantised
from closecall.backends.trial import Trial
from closecall.quantisation.codes import NAMED
from closecall.types.finding import Finding
from closecall.types.roles import ROLES

# Each gives None for a side that is not quantised, or not of its kind.
OPENERS: tuple[Callable[[str, object, Job], QuantisedModel | None], ...] = (modules.try_open,)


def try_judge(trial: Trial) -> Finding | None:
    reference, candidate = (
        next(filter(None, (opener(role, given, trial.job) for opener in OPENERS)), None)
        for role, given in zip(ROLES, trial.given, strict=True)
    )
    declared = NAMED.get(str(trial.options.precision))
    if not (reference or candidate or declared):
        return None
    options = dataclasses.replace(trial.options, precision=None) if declared else trial.options
    return judge_quantised(
        dataclasses.replace(trial, options=options), (reference, candidate), declared
    )
