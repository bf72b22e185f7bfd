"""In the worker: a callable on NumPy arrays. Nothing here may need torch."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from closecall.backends.process.array_records import (
    Abilities,
    ArrayStep,
    Hole,
    Slot,
    filled,
    map_tree,
)
from closecall.types.errors import Error
from closecall.workers.packing import Array
from closecall.workers.server import user_code


class Host:
    def __init__(self, role: str, side: Any, seed: int) -> None:
        if not callable(side):
            raise Error(f"The {role} is a {type(side).__name__}, which cannot be called.")
        self._role, self._side, self._seed, self._exact_side = role, side, seed, None
        self._label = getattr(side, "__name__", type(side).__name__)
        if hasattr(side, "exact"):
            with user_code(f"The {role}'s exact()"):
                try:
                    self._exact_side = side.exact()
                except NotImplementedError as reason:
                    self._label += f" ({reason})" if str(reason) else ""
                    return
            if not callable(self._exact_side):
                raise Error(f"The {role}'s exact() must return a side that works in float64.")
            if hasattr(side, "vjp") and not hasattr(self._exact_side, "vjp"):
                raise Error(f"The {role} has a vjp, so the side that exact() returns needs one.")

    def describe(self) -> Abilities:
        return Abilities(
            self._label,
            vjp=hasattr(self._side, "vjp"),
            exact=self._exact_side is not None,
            intermediates=hasattr(self._exact_side or self._side, "intermediates"),
            parameters=self._weights("parameters"),
            buffers=self._weights("buffers"),
        )

    def forward(self, exact: bool, arguments: dict[Slot, Any]) -> tuple[Any, list[Array]]:
        """The outline of the result, and the arrays that fill it."""
        arrays: list[Array] = []

        def take(leaf: Any) -> Any:
            if leaf is None or isinstance(leaf, str):
                return leaf
            arrays.append(self._array(leaf, "result", exact))
            return Hole(len(arrays) - 1)

        return map_tree(take, self._call("__call__", exact, arguments)), arrays

    def backward(
        self, exact: bool, arguments: dict[Slot, Any], outline: Any, cotangents: list[Array | None]
    ) -> dict[Slot, Array]:
        returned = self._call("vjp", exact, arguments, filled(outline, cotangents))
        if not isinstance(returned, Mapping):
            returned = dict(
                enumerate(returned if isinstance(returned, list | tuple) else [returned])
            )
        gradients = {}
        for slot, gradient in returned.items():
            if gradient is None:
                continue
            if slot not in arguments:
                raise Error(f"The {self._role}'s vjp gave a gradient for {slot!r}, no argument.")
            gradients[slot] = self._array(gradient, "gradient", exact)
            if (shape := gradients[slot].shape) != (wanted := np.shape(arguments[slot])):
                raise Error(
                    f"The {self._role}'s vjp gave a gradient of shape {list(shape)} "
                    f"for argument {slot!r}, whose shape is {list(wanted)}."
                )
        return gradients

    def steps(self, exact: bool, arguments: dict[Slot, Any]) -> dict[str, ArrayStep]:
        if not hasattr(self._exact_side if exact else self._side, "intermediates"):
            return {}
        returned = self._call("intermediates", exact, arguments)
        if not isinstance(returned, Mapping):
            raise Error(f"The {self._role}'s intermediates must return a dict of arrays by name.")
        steps: dict[str, ArrayStep] = {}
        for name, entry in returned.items():
            told = entry if isinstance(entry, Mapping) else {"value": entry}
            inputs = tuple(told["inputs"]) if "inputs" in told else None
            if unknown := [slot for slot in inputs or () if slot not in {*steps, *arguments}]:
                raise Error(
                    f"The {self._role}'s intermediate {name} reads {unknown[0]!r}, "
                    "which is neither an argument nor an earlier intermediate."
                )
            value = self._array(told.get("value"), f"intermediate {name}", exact)
            settings = tuple(told.get("settings", {}).items())
            steps[str(name)] = ArrayStep(value, told.get("op", str(name)), inputs, settings)
        return steps

    def _call(self, method: str, exact: bool, arguments: dict[Slot, Any], *first: Any) -> Any:
        if exact:
            arguments = {slot: _widened(value) for slot, value in arguments.items()}
        before = {s: v.tobytes() for s, v in arguments.items() if isinstance(v, np.ndarray)}
        args = [value for slot, value in arguments.items() if isinstance(slot, int)]
        kwargs = {slot: value for slot, value in arguments.items() if isinstance(slot, str)}
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)
        what = f"The {self._role}" + ("" if method == "__call__" else f"'s {method}")
        with user_code(what + (", in float64," if exact else "")):
            returned = getattr(self._exact_side if exact else self._side, method)(
                *first, *args, **kwargs
            )
        for slot, values in before.items():
            if arguments[slot].tobytes() != values:
                raise Error(
                    f"{what} wrote into its argument {slot!r}. Such a change cannot be compared "
                    'with arrays="numpy": work on a copy, and return it.'
                )
        return returned

    def _array(self, value: Any, what: str, exact: bool = False) -> Array:
        with user_code(f"Reading the {self._role}'s {what}"):
            array: Array = np.asarray(value)
        if array.dtype.kind not in "biufc":
            raise Error(f"The {self._role}'s {what} holds a {type(value).__name__}, not numbers.")
        if exact and _widened(array).dtype != array.dtype:
            # Its rounding would pass for other maths.
            raise Error(
                f"The {self._role}'s exact() side gave a {array.dtype} {what}. "
                "It must work in float64 throughout."
            )
        return array

    def _weights(self, kind: str) -> dict[str, Array]:
        held = getattr(self._side, kind, None)
        if not isinstance(held, Mapping):
            return {}
        return {name: self._array(value, name) for name, value in held.items()}


def _widened(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return value.astype(np.promote_types(value.dtype, np.float64), copy=False)
    return value
