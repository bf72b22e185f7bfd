"""Forecasting the learning rate, so that schedules which part after the recorded steps show."""

import contextlib
import copy
import functools
import gc
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from closecall.recordings.records import Schedule

# This takes a tenth of a second. Later changes show in the schedulers' settings.
_FORECAST_STEPS = 10_000
# These count a scheduler's progress, or repeat the optimizer's rates.
_PROGRESS = ("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")


class ScheduleWatch:
    """Follows the schedulers of one optimizer over the recorded steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._schedulers = _schedulers_of(optimizer)
        # The recording's numbers for this optimizer's steps.
        self.steps: list[int] = []
        self._rates: list[list[float]] = []
        self._progress: list[list[int]] = []
        self._copies: list[Any] = []

    def note_step(self, number: int) -> None:
        self.steps.append(number)
        if not self._schedulers:
            return
        # Copies on a stand-in can run ahead without touching the user's optimizer.
        groups = [
            {key: float(v) if key == "lr" else v for key, v in group.items() if key != "params"}
            for group in self._optimizer.param_groups
        ]
        stand_in = SimpleNamespace(
            param_groups=groups, defaults=self._optimizer.defaults, step=None
        )
        self._copies = [_copied(scheduler, stand_in) for scheduler in self._schedulers]
        self._rates.append([group["lr"] for group in groups])
        self._progress.append(list(map(_progress, self._schedulers)))

    def schedule(self) -> Schedule | None:
        if not self._copies or len(set(map(len, self._rates))) > 1:
            return None
        # Accelerate advances a scheduler once for each rank.
        *_, before, last = [[done - 1 for done in self._progress[0]], *self._progress]
        strides = {
            scheduler: now - then
            for scheduler, then, now in zip(self._copies, before, last, strict=True)
            # Its steps depend on a metric, and cannot be foreseen.
            if not isinstance(scheduler, ReduceLROnPlateau) or len(self._copies) == 1
        }
        if idle := max(strides.values(), default=0) < 1:
            strides = dict.fromkeys(strides, 1)
        kind = " + ".join(type(scheduler).__name__ for scheduler in self._copies)
        settings = dict(setting for s in self._copies for setting in _settings(s, ""))
        rates = [*self._rates[-1 if idle else 0 :], *self._forecast(strides)]
        return Schedule(
            kind, settings, torch.tensor(rates, dtype=torch.float64, device="cpu"), idle
        )

    def _forecast(self, strides: dict[Any, int]) -> list[list[float]]:
        """`strides` says how often each scheduler is stepped for one step of the optimizer."""
        groups, rates = self._copies[0].optimizer.param_groups, []
        # The forecast ends where a scheduler raises: at its last step, or for want of a metric.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            for _ in range(_FORECAST_STEPS // max(strides.values())):
                for scheduler, stride in strides.items():
                    for _ in range(stride):
                        scheduler.step()
                rates.append([float(group["lr"]) for group in groups])
        return rates


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """The outermost ones. An optimizer has no reference to them, and may be given in a wrapper."""
    kinds, pending = set(), [LRScheduler]
    while pending:
        kinds.add(kind := pending.pop())
        pending += kind.__subclasses__()
    found = [
        held
        for held in gc.get_referrers(*kinds)
        if type(held) in kinds
        if getattr(vars(held).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]
    inner = {id(part) for scheduler in found for part in _parts(scheduler)}
    outermost = (scheduler for scheduler in found if id(scheduler) not in inner)
    return sorted(outermost, key=lambda scheduler: type(scheduler).__name__)


def _parts(scheduler: Any) -> Iterator[Any]:
    for value in vars(scheduler).values():
        items = value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, LRScheduler))


def _progress(scheduler: Any) -> int:
    own = getattr(scheduler, "last_epoch", None)
    return max(map(_progress, _parts(scheduler)), default=0) if own is None else int(own)


def _copied(value: Any, stand_in: object) -> Any:
    """Not a deep copy: a scheduler may refer to a whole trainer."""
    if type(value) in (list, tuple):
        return type(value)(_copied(item, stand_in) for item in value)
    if not isinstance(value, LRScheduler):
        return copy.copy(value) if isinstance(value, dict | set) else value
    made = object.__new__(type(value))
    vars(made).update({name: _copied(held, stand_in) for name, held in vars(value).items()})
    vars(made)["optimizer"] = stand_in
    return made


def _settings(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Numbers and text, also those that are bound to a schedule's function by keyword."""
    if isinstance(value, LRScheduler):
        for key, held in vars(value).items():
            if key not in _PROGRESS and (key in ("_milestones", "_schedulers") or key[0] != "_"):
                yield from _settings(held, f"{name}.{key.lstrip('_')}".lstrip("."))
    elif isinstance(value, functools.partial):
        for key, held in value.keywords.items():
            yield from _settings(held, key)
    elif isinstance(value, list | tuple) and not all(map(_is_plain, value)):
        for index, item in enumerate(value):
            yield from _settings(item, f"{name}[{index}]")
    elif isinstance(value, list | tuple | dict):
        # The rates of each group are compared as such.
        if "lr" not in name and all(map(_is_plain, value)):
            yield name, repr(list(value))
    elif _is_plain(value):
        yield name, repr(value)


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)
