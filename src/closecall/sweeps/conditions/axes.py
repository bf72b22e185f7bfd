"""The axes of a sweep, and how their values are written in a condition."""

import ast
import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# A cell, as the position of its value on each axis.
Spot = tuple[int, ...]

# An ordered axis up to this long is run at every value; a longer one is sampled and bisected.
LONGEST_COVERED = 512
# Evenly spaced samples of a longer axis, and a row of neighbours that shows short periods.
_SAMPLES = 64
# A longer name is no use in a condition.
_LONGEST_NAME = 80
# Ways to tell values apart with nothing but the axis name in scope, the most readable first.
_SUBJECTS = (
    "{}",
    "{}.__name__",
    "str({})",
    "repr({})",
    "{}.__class__.__name__",
    "tuple({}.shape)",
    "str({}.dtype)",
    "{}.tolist()",
    "{}.__code__.co_firstlineno",
)


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    # Ascending, if the axis is ordered.
    values: Sequence[Any]
    # An expression in `name`, and the literal that it gives for each value.
    subject: str
    keys: Sequence[Any]
    ordered: bool = False
    # Nothing but their identity tells the values apart.
    nameless: bool = False

    def __len__(self) -> int:
        return len(self.values)

    def label(self, position: int) -> str:
        """The same in every process."""
        return f"{self.name}[{position}]" if self.nameless else repr(self.keys[position])

    @cached_property
    def whole(self) -> bool:
        """Whether the values are whole numbers."""
        return isinstance(self.values, range) or all(type(v) is int for v in self.values)

    @cached_property
    def landmarks(self) -> Sequence[int]:
        """The positions that a sweep covers, ascending."""
        length = len(self)
        if length <= LONGEST_COVERED or not self.ordered:
            return range(length)
        found = {(length - 1) * step // _SAMPLES for step in range(_SAMPLES + 1)}
        found.update(range(_SAMPLES))
        # Kernels change at powers of two.
        for power in range(int(abs(self.values[-1])).bit_length()):
            at = bisect.bisect_left(self.values, 2**power)
            found.update((at - 1, at, at + 1))
        return sorted(position for position in found if 0 <= position < length)


def make_axis(name: str, values: Sequence[Any], names: Sequence[str] = ()) -> Axis:
    """`names` are those of all axes, which hide any builtins that they are named after."""
    if isinstance(values, range):
        ascending = values if values.step > 0 else values[::-1]
        return Axis(name, ascending, name, ascending, ordered=len(values) > 2)
    if all(type(value) in (int, float) and math.isfinite(value) for value in values):
        numbers = sorted(set(values))
        if len(numbers) == len({repr(value) for value in values}):
            return Axis(name, numbers, name, numbers, ordered=len(numbers) > 2)
    distinct = list({repr(v) if _is_literal(v) else id(v): v for v in values}.values())
    for pattern in _SUBJECTS:
        subject = pattern.format(name)
        # Any failure only means that these values cannot be named in this way.
        with contextlib.suppress(Exception):
            keys = [eval(subject, {**dict.fromkeys(names), name: value}) for value in distinct]
            readable = subject == name or all(map(_is_readable, keys))
            if readable and all(map(_is_literal, keys)) and _all_differ(keys):
                return Axis(name, distinct, subject, keys)
    return Axis(name, distinct, f"id({name})", list(map(id, distinct)), nameless=True)


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_literal, value))
    if type(value) not in (bool, int, float, complex, str, bytes, dict, type(None)):
        return False
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError, RuntimeError):
        return False


def _is_readable(key: object) -> bool:
    text = repr(key)
    return len(text) <= _LONGEST_NAME and " at 0x" not in text and "<lambda>" not in text


def _all_differ(keys: Sequence[Any]) -> bool:
    try:
        return len(set(keys)) == len(keys)
    except TypeError:
        return all(one != other for one, other in itertools.combinations(keys, 2))


def grid_size(axes: Sequence[Axis]) -> int:
    return math.prod(map(len, axes))


def every_spot(axes: Sequence[Axis]) -> Iterator[Spot]:
    return itertools.product(*(range(len(axis)) for axis in axes))


def moved(spot: Spot, axis: int, position: int) -> Spot:
    return (*spot[:axis], position, *spot[axis + 1 :])
