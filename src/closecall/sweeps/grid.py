"""What the user asked to sweep, checked, and what each cell of it means."""

import inspect
import itertools
import keyword
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from closecall.sweeps.conditions.axes import Axis, Spot, make_axis
from closecall.sweeps.switches import Switch
from closecall.types.errors import Error
from closecall.workers.spec import Process

# The axis of this name gives a rate. It is no part of a condition.
SEED = "seed"
# Only a range can be longer, because it is never listed. This also stops an endless iterator.
_MOST_VALUES = 100_000
_EXAMPLE = '{"size": range(1, 201), "bias": [True, False]}'


@dataclass(frozen=True)
class Grid:
    # The seed, if there is one, comes last.
    axes: tuple[Axis, ...]
    # Axis name -> the kind of switch.
    switches: Mapping[str, str]
    variables: tuple[str, ...]
    # The reference's value of each switch and variable.
    first: Mapping[str, Any]

    @property
    def seeded(self) -> bool:
        return bool(self.axes) and self.axes[-1].name == SEED

    def point(self, spot: Spot) -> dict[str, Any]:
        return {axis.name: axis.values[at] for axis, at in zip(self.axes, spot, strict=True)}

    def labels(self, spot: Spot) -> dict[str, str]:
        return {axis.name: axis.label(at) for axis, at in zip(self.axes, spot, strict=True)}

    def arguments(self, spot: Spot) -> dict[str, Any]:
        return {name: value for name, value in self.point(spot).items() if name not in self.first}

    def settings(self, spot: Spot | None) -> dict[str, Any]:
        """Those of the cell's candidate; for None, those of every reference."""
        point = self.first if spot is None else self.point(spot)
        return {kind: point[name] for name, kind in self.switches.items()}

    def env(self, spot: Spot | None) -> dict[str, str | None]:
        point = self.first if spot is None else self.point(spot)
        return {n: None if point[n] is None else str(point[n]) for n in self.variables}


def make_grid(case: Callable[..., Any], axes: object, env: object) -> Grid:
    given, variables = _named("axes", axes), _named("env", env)
    if both := given.keys() & variables.keys():
        raise Error(f"{min(both)} is in both axes and env. Keep it in one of them.")
    if not given and not variables:
        raise Error(f"There is nothing to sweep. Give axes (AXES in a case file) like {_EXAMPLE}.")
    switches = {name: v.kind for name, v in given.items() if isinstance(v, Switch)}
    values = {name: _listed(name, listed) for name, listed in (given | variables).items()}
    for name in variables:
        values[name] = [os.fspath(v) if isinstance(v, os.PathLike) else v for v in values[name]]
        for value in values[name]:
            # It checks the value as it would for a worker.
            Process(f"{__file__}:make_grid", env={name: value})
    first = {name: values[name][0] for name in (*switches, *variables)}
    _require_fit(case, [name for name in values if name not in first])
    names = sorted(values, key=lambda name: name == SEED)
    made = tuple(make_axis(name, values[name], names) for name in names)
    return Grid(made, switches, tuple(variables), first)


def _named(option: str, given: object) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise Error(f"{option} is a {type(given).__name__}. Map names to values: {_EXAMPLE}.")
    for name in given:
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise Error(f"{option} has the name {name!r}. Conditions need Python identifiers.")
    return dict(given)


def _listed(name: str, given: object) -> Sequence[Any]:
    values: Any = given.values if isinstance(given, Switch) else given
    if isinstance(values, np.ndarray | torch.Tensor) and values.ndim < 2:
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise Error(f"{name} is {given!r}. Give a list of its values, even if there is only one.")
    if isinstance(values, Set):
        # A set's own order changes from one process to the next.
        values = sorted(values, key=repr)
    if not isinstance(values, range):
        values = list(itertools.islice(values, _MOST_VALUES + 1))
        if len(values) > _MOST_VALUES:
            raise Error(f"{name} has over {_MOST_VALUES:,} values. Give fewer, or a range.")
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not values:
        raise Error(f"{name} has no values. Give it some, or leave it out.")
    listed: Sequence[Any] = values
    return listed


def _require_fit(case: Callable[..., Any], names: list[str]) -> None:
    if not callable(case):
        raise Error(
            f"case is a {type(case).__name__}. Give a function that takes the axes as keywords "
            'and returns a dict like {"reference": model, "candidate": port, "args": (x,)}.'
        )
    try:
        inspect.signature(case).bind(**dict.fromkeys(names))
    except TypeError as error:
        raise Error(
            f"The axes do not fit the case: {error}. Each axis must be one of its parameters, "
            "or come from closecall.switches()."
        ) from error
    except ValueError:
        # It has no signature to read. A misfit then shows in the cells.
        return
