"""Checking the options that every verb which runs a side has in common."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from closecall.align.names import Names
from closecall.backends.job import Job
from closecall.judge.comparison import Options
from closecall.quantisation.codes import NAMED
from closecall.shadow import pytrees
from closecall.types.errors import Error
from closecall.types.precision import precision_of


def make_options(
    *, backward: bool | None, names: Names | None, min_effect: float, precision: object = None
) -> Options:
    if not isinstance(min_effect, numbers.Real) or not 0 <= min_effect < math.inf:
        raise Error(f"min_effect is {min_effect!r}. Give a multiple of the noise, from 0 up.")
    declared = None if precision is None else precision_of(str(precision))
    if declared and not (declared.rounds or declared.name in NAMED):
        names_known = ", ".join(("float32", "float16", "bfloat16", *NAMED))
        raise Error(f"precision is {precision!r}. Give a dtype, or one of: {names_known}.")
    return Options(backward=backward, names=names, min_effect=min_effect, precision=declared)


def make_job(
    args: Any,
    kwargs: Mapping[str, Any] | None,
    *,
    loss: Callable[[Any], Any] | None,
    select: Callable[[Any], Any] | None,
    backward: bool | None,
    seed: int,
) -> Job:
    if isinstance(args, Mapping):
        raise Error(
            "args is a mapping. Pass it as kwargs= to give keyword arguments, "
            "or as args=(mapping,) to give it as one argument."
        )
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(isinstance(k, str) for k in kwargs)
    ):
        raise Error("kwargs must map names to values. Put every positional argument in args.")
    for name, function in (("loss", loss), ("select", select)):
        if function is not None and not callable(function):
            raise Error(
                f"{name} is a {type(function).__name__}. Give a function of the side's result."
            )
    if backward not in (None, True, False):
        raise Error(f"backward is {backward!r}. Give True, False or None.")
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**63:
        raise Error(f"seed is {seed!r}. Give a whole number from 0 up.")
    if backward and torch.is_inference_mode_enabled():
        raise Error("backward=True cannot work under torch.inference_mode(). Call it outside.")
    args, kwargs = tuple(args) if type(args) in (tuple, list) else (args,), dict(kwargs or {})
    inputs = pytrees.argument_leaves(args, kwargs).values()
    wanted = loss is not None or any(getattr(leaf, "requires_grad", False) for leaf in inputs)
    # An outer `no_grad` is often there for other code, and must not hide what was asked for.
    autograd = torch.is_grad_enabled() or (wanted and not torch.is_inference_mode_enabled())
    return Job(
        args=args,
        kwargs=kwargs,
        gradient_wanted=wanted,
        loss=loss,
        select=select,
        needs_grad=autograd if backward is None else backward,
        seed=int(seed),
    )
