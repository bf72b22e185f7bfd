"""What passes between a side on NumPy arrays and its caller."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from closecall.workers.packing import Array

# An argument's position or keyword.
Slot = int | str


class Abilities(NamedTuple):
    """What the side offers besides being called."""

    label: str
    vjp: bool
    exact: bool
    intermediates: bool
    parameters: dict[str, Array]
    buffers: dict[str, Array]


class Step(NamedTuple):
    value: Array
    op: str
    # Earlier steps and arguments; None if the side does not say.
    inputs: tuple[Slot, ...] | None
    settings: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Hole:
    """Stands for an array in the outline of a result."""

    index: int


def map_nest(function: Callable[[Any], Any], nest: Any) -> Any:
    """The containers come out as built-in ones, which the other process is sure to have."""
    if isinstance(nest, tuple) and hasattr(nest, "_asdict"):
        nest = nest._asdict()
    if isinstance(nest, Mapping):
        return {key: map_nest(function, item) for key, item in nest.items()}
    if isinstance(nest, list | tuple):
        items = [map_nest(function, item) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest)


def filled(outline: Any, values: list[Any]) -> Any:
    return map_nest(lambda leaf: values[leaf.index] if isinstance(leaf, Hole) else leaf, outline)
