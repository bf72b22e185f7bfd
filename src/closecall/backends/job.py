"""What every side of a study is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Job:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    loss: Callable[[Any], Any] | None = None
    select: Callable[[Any], Any] | None = None
    # Whether the side runs with autograd on. Some modules take another path without it.
    needs_grad: bool = True
    # The caller gave `loss`, or an input that requires a gradient.
    gradient_wanted: bool = False
    seed: int = 0
