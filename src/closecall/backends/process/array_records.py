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
    # Of the side that `exact` returns, or else of the side itself.
    intermediates: bool
    parameters: dict[str, Array]
    buffers: dict[str, Array]


class ArrayStep(NamedTuple):
    value: Array
    op: str
    # Earlier steps and arguments; None if the side does not say.
    inputs: tuple[Slot, ...] | None
    settings: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Hole:
    """Stands for an array in the outline of a result."""

    index: int


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """The containers come out as built-in ones, which the other process is sure to have."""
    if isinstance(tree, tuple) and hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        return {key: map_tree(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_tree(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)


def filled(outline: Any, values: list[Any]) -> Any:
    return map_tree(lambda leaf: values[leaf.index] if isinstance(leaf, Hole) else leaf, outline)
