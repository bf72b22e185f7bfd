"""One op call, and what its schema says about it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.model.dtypes import is_float, roundoff
from closecall.shadow import families, private
from closecall.shadow.private import Op


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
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
    return Plan(
        label=f"{namespace}.{name}",
        family=family,
        builtin=builtin,
        arguments=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments},
        written=(*written, *families.UNDECLARED_WRITES.get(family, ())),
        unread=frozenset(unread),
        view=(aliases and not written) or torch.Tag.inplace_view in op.tags,
        pointwise=torch.Tag.pointwise in op.tags or name.startswith("_foreach_"),
        seeded=torch.Tag.nondeterministic_seeded in op.tags,
        reads_values=torch.Tag.data_dependent_output in op.tags,
    )


class Call:
    """An op with its arguments, which can be read and replaced by name."""

    def __init__(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self.plan = plan_for(op)
        self.named = dict(zip(self.plan.arguments, args, strict=False)) | kwargs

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
        return list(tensors_in(list(self.named.values())))

    def operands(self) -> list[Tensor]:
        """The tensors whose values matter."""
        unread = self.plan.unread
        return list(tensors_in([v for name, v in self.named.items() if name not in unread]))

    def written(self) -> list[Tensor]:
        if self.plan.family in families.UNDECLARED_WRITES and self["training"] is False:
            return []
        return list(tensors_in([self[name] for name in self.plan.written]))

    def outputs(self, returned: Any) -> list[Tensor]:
        """What the op returned, then whatever else it wrote to."""
        results = list(tensors_in(returned))
        return results + [t for t in self.written() if not any(t is other for other in results)]

    def settings(self) -> tuple[tuple[str, object], ...]:
        """The arguments that are not tensors, where they can bear on the maths."""
        found: list[tuple[str, object]] = []
        for name in self.plan.arguments:
            value = self[name]
            if name in families.HOUSEKEEPING_ARGUMENTS:
                continue
            if isinstance(value, list) and all(isinstance(v, int | float) for v in value):
                found.append((name, tuple(value)))
            elif isinstance(value, int | float | complex | str | None):
                found.append((name, value))
        return tuple(found)

    def widened(self, exact: Callable[[Tensor], Tensor]) -> "Call":
        """The same call on float64 values, asking for float64 results."""
        call = self.map(exact)
        changes: dict[str, Any] = {}
        for name, value in call.named.items():
            if isinstance(value, torch.dtype) and roundoff(value):
                changes[name] = wide_dtype(value)
            elif isinstance(value, torch.device):
                changes[name] = shadow_device(value)
            elif name == "half_to_float":
                changes[name] = False
        return call.replace(**changes) if changes else call


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def shadow_device(device: torch.device) -> torch.device:
    # Apple's GPUs have no float64.
    return torch.device("cpu") if device.type == "mps" else device


def widen(tensor: Tensor) -> Tensor:
    """A float64 copy of a float tensor; integers only move to where the shadows are."""
    moved = tensor.to(shadow_device(tensor.device))
    return moved.to(wide_dtype(tensor.dtype), copy=True) if is_float(tensor) else moved
