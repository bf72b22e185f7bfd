"""How one side trains: its optimizer, and what a training loop does around the optimizer."""

import functools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from closecall.types.errors import Error

T = TypeVar("T")
# One value for both sides, or the reference's and the candidate's.
PerSide: TypeAlias = T | tuple[T, T]
Factory = Callable[..., Any]

_EXAMPLES = {
    "optimizer": "lambda parameters: torch.optim.SGD(parameters, lr=0.01)",
    "scheduler": "lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 10)",
    "scaler": 'lambda: torch.amp.GradScaler("cuda")',
}


@dataclass(frozen=True)
class Recipe:
    optimizer: Factory
    scheduler: Factory | None
    scaler: Factory | None
    # Given the parameters, it changes their gradients in place.
    clip: Factory | None
    # The number of forward and backward passes in one step.
    accumulate: int


def make_recipes(**given: Any) -> tuple[Recipe, Recipe]:
    """From the arguments of `compare_training` that have the names of a recipe's fields."""
    pairs = {name: _pair(name, value) for name, value in given.items()}
    reference, candidate = (
        Recipe(
            **{name: _factory(name, pairs[name][side]) for name in _EXAMPLES},
            clip=_clipping(pairs["clip"][side]),
            accumulate=_count(pairs["accumulate"][side]),
        )
        for side in range(2)
    )
    fewer, more = sorted((reference.accumulate, candidate.accumulate))
    if more % fewer:
        raise Error(f"accumulate is {given['accumulate']!r}. One number must divide the other.")
    return reference, candidate


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2:
        raise Error(
            f"{name} is a {type(value).__name__} of {len(value)}. "
            "Give one value for both sides, or a pair with the reference's first."
        )
    return value[0], value[1]


def _factory(name: str, value: Any) -> Any:
    if not callable(value) and (value is not None or name == "optimizer"):
        raise Error(
            f"{name} is a {type(value).__name__}. Give a function that makes a new one, "
            f"or a pair of such functions: {_EXAMPLES[name]}."
        )
    return value


def _clipping(value: Any) -> Factory | None:
    if value is None or callable(value):
        clip: Factory | None = value
        return clip
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise Error(
            f"clip is {value!r}. Give the largest norm of the gradients, above 0, "
            "or a function of the parameters that clips their gradients."
        )
    return functools.partial(torch.nn.utils.clip_grad_norm_, max_norm=value)


def _count(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise Error(f"accumulate is {value!r}. Give a whole number of batches, from 1 up.")
    return int(value)
