"""One op call, and what its schema says about it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.host.allocation import copy_of
from closecall.shadow import families, private
from closecall.shadow.private import Op
from closecall.types.devices import float64_device
from closecall.types.precision import is_float, precision_of

_SEQUENCES = list, tuple
_NUMBERS = int, float
_SETTINGS = int, float, complex, str, type(None)


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, _SEQUENCES):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _SEQUENCES):
            found += tensors_in(item)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _SEQUENCES):
        changed = [map_tensors(change, item) for item in value]
        return changed if isinstance(value, list) else tuple(changed)
    return value


@dataclass(frozen=True)
class Plan:
    """Facts about an op that do not depend on its arguments."""

    label: str
    # The name without namespace, overload or in-place underscore: the key of the family tables.
    family: str
    builtin: bool
    arguments: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    # Arguments whose values the op does not read.
    unread: frozenset[str]
    view: bool
    pointwise: bool
    seeded: bool
    reads_values: bool
    # Arguments that can bear on the maths without being tensors.
    settings: tuple[str, ...]
    # It takes a dtype or a device, which the shadow's call must have otherwise.
    typed: bool

    @functools.cached_property
    def routine(self) -> bool:
        """Its shadow is the same op on the exact operands, and no more."""
        tables = families.JUMPS, families.FREE_SIGNS, families.READS_STORAGE, families.ALLOCATES
        special = self.written or self.unread or self.seeded or self.typed
        return not (special or any(self.family in table for table in tables))


@functools.cache
def plan_for(op: Op) -> Plan:
    schema = private.schema(op)
    namespace, name = schema.name.split("::")
    builtin = namespace == "aten"
    family = name.removesuffix("_").removeprefix("_foreach_") if builtin else schema.name
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    unread = {a.name for a in schema.arguments if a.is_out}
    redraws = family in families.REDRAWS and name.endswith("_")
    if redraws or family in families.IGNORES_FIRST_OPERAND or (builtin and name.endswith("_like")):
        unread.add(schema.arguments[0].name)
    aliases = any(result.alias_info is not None for result in schema.returns)
    names = tuple(a.name for a in schema.arguments)
    return Plan(
        label=f"{namespace}.{name}",
        family=family,
        builtin=builtin,
        arguments=names,
        defaults={a.name: a.default_value for a in schema.arguments},
        written=(*written, *families.UNDECLARED_WRITES.get(family, ())),
        unread=frozenset(unread),
        view=(aliases and not written) or torch.Tag.inplace_view in op.tags,
        pointwise=torch.Tag.pointwise in op.tags or name.startswith("_foreach_"),
        seeded=torch.Tag.nondeterministic_seeded in op.tags,
        reads_values=torch.Tag.data_dependent_output in op.tags,
        settings=tuple(n for n in names if n not in families.HOUSEKEEPING_ARGUMENTS),
        typed=not builtin or any("type" in n or n in ("device", "half_to_float") for n in names),
    )


class Call:
    """An op with its arguments, which can be read and replaced by name."""

    __slots__ = ("_tensors", "args", "kwargs", "named", "op", "plan")

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.plan = plan_for(op)
        self.named = dict(zip(self.plan.arguments, args, strict=False), **kwargs)
        self._tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)

    def __getitem__(self, name: str) -> Any:
        return self.named.get(name, self.plan.defaults.get(name))

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def replace(self, /, **changes: Any) -> "Call":
        named = self.named | changes
        args = tuple(named.pop(name) for name in self.plan.arguments[: len(self.args)])
        return Call(self.op, args, named)

    def map(self, change: Callable[[Tensor], Any]) -> "Call":
        """Visits the tensors in the order of `tensors`."""
        args = map_tensors(change, self.args)
        kwargs = {name: map_tensors(change, value) for name, value in self.kwargs.items()}
        return Call(self.op, args, kwargs)

    def tensors(self) -> list[Tensor]:
        return self._tensors

    def operands(self) -> list[Tensor]:
        """The tensors whose values matter."""
        if not (unread := self.plan.unread):
            return self._tensors
        return tensors_in([value for name, value in self.named.items() if name not in unread])

    def written(self) -> list[Tensor]:
        if not self.plan.written or (
            self.plan.family in families.UNDECLARED_WRITES and self["training"] is False
        ):
            return []
        return tensors_in([self[name] for name in self.plan.written])

    def outputs(self, returned: Any) -> list[Tensor]:
        """What the op returned, then whatever else it wrote to."""
        results = tensors_in(returned)
        if not self.plan.written:
            return results
        return results + [t for t in self.written() if not any(t is other for other in results)]

    def settings(self) -> tuple[tuple[str, object], ...]:
        """The arguments that are not tensors, where they can bear on the maths."""
        found: list[tuple[str, object]] = []
        for name in self.plan.settings:
            value = self[name]
            if isinstance(value, list) and all(isinstance(v, _NUMBERS) for v in value):
                found.append((name, tuple(value)))
            elif isinstance(value, _SETTINGS):
                found.append((name, value))
        return tuple(found)

    def widened(self, exact: Callable[[Tensor], Tensor]) -> "Call":
        """The same call on float64 values, asking for float64 results."""
        call = self.map(exact)
        if not self.plan.typed:
            return call
        changes: dict[str, Any] = {}
        for name, value in call.named.items():
            if isinstance(value, torch.dtype) and precision_of(value).rounds:
                changes[name] = wide_dtype(value)
            elif isinstance(value, torch.device):
                changes[name] = float64_device(value)
            elif name == "half_to_float":
                changes[name] = False
        return call.replace(**changes) if changes else call


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def widen(tensor: Tensor) -> Tensor:
    """A float64 copy of a float tensor; integers only move to where the shadows are."""
    moved = tensor if tensor.is_cpu else tensor.to(float64_device(tensor.device))
    return copy_of(moved, wide_dtype(tensor.dtype)) if is_float(tensor) else moved
