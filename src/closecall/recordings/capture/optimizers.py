"""What a recording keeps of an optimizer at each step: its settings, state and schedule."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from closecall.recordings.capture.schedules import ScheduleWatch
from closecall.recordings.capture.tensors import is_readable, local
from closecall.recordings.records import Step
from closecall.shadow.pytrees import dense


class MadeOptimizers:
    """The optimizers that a script has made so far."""

    def __init__(self) -> None:
        self._alive = weakref.WeakSet[Optimizer]()

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        original = Optimizer.add_param_group

        def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            self._alive.add(optimizer)
            original(optimizer, param_group)

        Optimizer.add_param_group = add_param_group  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            Optimizer.add_param_group = original  # type: ignore[method-assign]

    @property
    def exist(self) -> bool:
        return bool(self._alive)

    def hold(self, module: nn.Module) -> bool:
        weights = set(module.parameters())
        groups = (group for optimizer in self._alive for group in optimizer.param_groups)
        return any(not weights.isdisjoint(group["params"]) for group in groups)


class Optimizers:
    def __init__(self, name_of: Callable[[Tensor], str | None]) -> None:
        self._name_of = name_of
        self._state: dict[str, float] = {}
        self._watches: dict[Optimizer, ScheduleWatch] = {}

    def before_step(self, optimizer: Optimizer) -> None:
        self._state = _sizes_of(optimizer.state)

    def after_step(self, optimizer: Optimizer, number: int) -> Step:
        """The step's description. Its `end` is left for the caller to set."""
        if optimizer not in self._watches:
            self._watches[optimizer] = ScheduleWatch(optimizer)
        self._watches[optimizer].note_step(number)
        groups = optimizer.param_groups
        names = tuple(tuple(filter(None, map(self._name_of, group["params"]))) for group in groups)
        return Step(0, type(optimizer).__name__, _settings(groups), names, self._state)

    def with_schedules(self, steps: list[Step]) -> list[Step]:
        steps = list(steps)
        for watch in self._watches.values():
            if schedule := watch.schedule():
                for position, number in enumerate(watch.steps):
                    row = 0 if schedule.idle else position
                    steps[number] = steps[number]._replace(schedule=schedule, position=row)
        return steps


def _settings(groups: list[dict[str, Any]]) -> dict[str, str]:
    """Each group's plain numbers and switches."""

    def plain(group: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name, value in group.items():
            if name == "params":
                continue
            is_list = isinstance(value, tuple | list)
            parts = [_as_number(part) for part in (value if is_list else [value])]
            if None not in parts:
                yield name, repr(tuple(parts) if is_list else parts[0])

    suffixes = [f" of group {index}" * (len(groups) > 1) for index in range(len(groups))]
    return {
        name + suffix: value
        for group, suffix in zip(groups, suffixes, strict=True)
        for name, value in plain(group)
    }


def _as_number(value: object) -> float | None:
    if isinstance(value, int):
        return value
    is_scalar = isinstance(value, Tensor) and value.numel() == 1 and value.is_floating_point()
    return float(value) if is_scalar or isinstance(value, float) else None  # type: ignore[arg-type]


def _sizes_of(state: Mapping[Tensor, Any]) -> dict[str, float]:
    """For each key: the largest step count, or the norm over all weights."""
    sizes: dict[str, float] = {}
    for entries in state.values():
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if is_readable(value) and value.is_floating_point():
                value = float(torch.linalg.vector_norm(dense(local(value)).detach().float()))
            if isinstance(value, int | float) and math.isfinite(value):
                combine = max if key == "step" else math.hypot
                sizes[str(key)] = float(combine(sizes.get(str(key), 0.0), value))
    return sizes
