"""A variation is a few changes to the example. It is plain data, and says itself in words."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from closecall.fuzzing.example import Example, Role, role_of
from closecall.fuzzing.layouts import GRADIENT_LAYOUTS, LAYOUTS, WithGradientLayout
from closecall.fuzzing.sizes import Dimension, Slot, laid_out_like, resized
from closecall.fuzzing.values import IGNORED, KINDS, changed_values
from closecall.fuzzing.weights import moved_weights
from closecall.shadow.perturbation import moved_by_value
from closecall.shadow.triton import CONFIGURATION
from closecall.types.roles import ROLES

SIZES, LAYOUT, VALUES = "sizes", "layouts", "values"
GRADIENTS, WEIGHTS, TUNING = "gradient layouts", "weights", "autotuner configurations"
# No fault is meant to depend on it: it tells a fault from a piece of bad luck.
REDRAWN = "redrawn"
# Enough to round every value anew in bfloat16.
_REDRAW = 2.0**-4


class Change(NamedTuple):
    aspect: str
    # A `Dimension`, or the names of inputs.
    target: Any = None
    value: Any = None

    def words(self, example: Example) -> str:
        if self.aspect == SIZES:
            return f"{size_title(self.target, example)} is {self.value:,}"
        if self.aspect == LAYOUT:
            return f"{self.target[0]} {LAYOUTS[self.value].words}"
        if self.aspect == VALUES:
            each = self.target[0] if len(self.target) == 1 else f"each of {', '.join(self.target)}"
            return f"{each} {KINDS[self.value].words}"
        if self.aspect == GRADIENTS:
            return f"the incoming gradient {GRADIENT_LAYOUTS[self.value].words}"
        if self.aspect == TUNING:
            return f"the autotuner picks configuration {self.value + 1}"
        return "the weights that sit at ones or zeros have other values"


Variation = tuple[Change, ...]


def in_words(variation: Variation, example: Example) -> str:
    return " and ".join(change.words(example) for change in variation if change.aspect != REDRAWN)


def size_title(dimension: Dimension, example: Example) -> str:
    name, axis = Slot(*dimension.slots[0])
    shape = example.inputs[name].shape
    which = "the first size" if axis == 0 else f"size {axis}"
    which = (
        "the length" if len(shape) == 1 else "the last size" if axis == len(shape) - 1 else which
    )
    factor = shape[axis] // dimension.length
    return f"{which} of {name}" + f" over {factor}" * (factor > 1)


@contextlib.contextmanager
def applied(example: Example, variation: Variation) -> Iterator[Example]:
    """Weights and the autotuner's choice belong to the sides, so they change only in the block."""

    def changes(aspect: str) -> list[Change]:
        return [change for change in variation if change.aspect == aspect]

    def seed(*key: object) -> int:
        return zlib.crc32(repr((example.job.seed, bool(changes(REDRAWN)), *key)).encode())

    if sizes := {change.target: change.value for change in changes(SIZES)}:
        example = resized(example, sizes, seed())
    inputs = dict(example.inputs)
    for name, tensor in inputs.items():
        if changes(REDRAWN) and tensor.is_floating_point() and role_of(tensor) is Role.DATA:
            values = moved_by_value(tensor.detach().cpu().double(), _REDRAW, 1)
            inputs[name] = laid_out_like(tensor, values)
    ignored = example.job.kwargs.get("ignore_index", IGNORED)
    for _, names, kind in changes(VALUES):
        for name in names:
            values = changed_values(kind, inputs[name], seed(name, kind), ignored)
            inputs[name] = laid_out_like(inputs[name], values)
    for _, (name,), layout in changes(LAYOUT):
        inputs[name] = LAYOUTS[layout].change(inputs[name].detach())
    changed = {
        name: tensor for name, tensor in inputs.items() if tensor is not example.inputs[name]
    }
    select = example.job.select
    for change in changes(GRADIENTS):
        select = WithGradientLayout(change.value, select)
    with contextlib.ExitStack() as stack:
        if changes(WEIGHTS):
            reference, candidate = (example.case[role] for role in ROLES)
            stack.enter_context(moved_weights(reference, candidate, seed()))
        for change in changes(TUNING):
            stack.callback(CONFIGURATION.reset, CONFIGURATION.set(change.value))
        yield example.with_inputs(changed, select=select)
