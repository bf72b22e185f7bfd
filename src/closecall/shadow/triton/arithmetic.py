"""Ops on real and exact values in step, with both kept on one side of every decision."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from closecall.shadow.perturbation import Perturber
from closecall.shadow.triton.sites import Line, Sites, current_line
from closecall.shadow.triton.values import (
    Array,
    Unsupported,
    Value,
    numpy_dtype,
    rounded,
    torch_dtype,
)
from closecall.types.graph import Origin
from closecall.types.precision import FLOAT64

# The Python around one op takes as long as NumPy does over this many elements.
_ELEMENTS_PER_OP = 2048
# A GPU's matrix unit adds this many products at once, before it rounds to the accumulator's type.
_PRODUCTS_AT_ONCE = 16
# Values this close are equal in theory, and only float64's own rounding orders them.
_TIE = 64 * FLOAT64.roundoff

TOO_LARGE = "makes the call too large to interpret"

Function = Callable[..., Array]


class Arithmetic:
    """Without `shadowed`, only the real values are computed and no site is recorded."""

    def __init__(self, sites: Sites, *, shadowed: bool, most_work: float = math.inf) -> None:
        self.sites, self.shadowed, self.most_work = sites, shadowed, most_work
        # The ops so far, and how many the whole launch is expected to take.
        self.work = self.expected = 0.0
        self.perturber: Perturber | None = None
        # Whether the exact values take the real side of a near-tie, or the real the exact side.
        self.pinned = True
        # The sites of arguments that depend on a weight or a float input.
        self.live = 0
        # The first sum to which lanes that only pad a block have added something.
        self.padded_sum: Line | None = None
        self.flips, self.decided, self.fragile = 0, False, False

    def spend(self, elements: int) -> None:
        self.work += 1 + elements / _ELEMENTS_PER_OP
        self.expect(self.work)

    def expect(self, work: float) -> None:
        self.expected = work
        if work > self.most_work:
            raise Unsupported(TOO_LARGE)

    def constant(self, number: float, dtype: Any) -> Value:
        if not dtype.is_floating():
            return Value(np.array([number]).astype(numpy_dtype(dtype)), dtype)
        value = Value(rounded(np.array([number], np.float64), dtype), dtype)
        if self.shadowed:
            value.number = number = float(number)
            value.exact = np.array([self.perturber.scalar(number) if self.perturber else number])
        return value

    def integer(self, function: Function, *operands: Value, dtype: Any = None) -> Value:
        data = function(*[operand.data for operand in operands])
        self.spend(data.size)
        return Value(data, dtype or operands[0].dtype).after(operands)

    def smooth(self, op: str, function: Function, *operands: Value, rounds: bool = True) -> Value:
        """An op that has no jump. `rounds` is False if its result is always representable."""
        dtype = operands[0].dtype
        real = function(*[operand.data for operand in operands])
        value = Value(rounded(real, dtype) if rounds else real, dtype).after(operands)
        if self.shadowed:
            value.exact = function(*[operand.wide for operand in operands])
        return self.made(value, op, operands, rounds=rounds)

    def step(self, op: str, function: Function, *operands: Value, dtype: Any = None) -> Value:
        """An op that is constant between its jumps."""
        value = Value(function(*[v.data for v in operands]), dtype or operands[0].dtype)
        value.after(operands)
        if self.shadowed:
            exact = function(*[operand.wide for operand in operands])
            self._count_flips(value, exact, function, operands)
            value.data = value.data if self.pinned else exact
        if not value.dtype.is_floating():
            self.spend(value.data.size)
            return value
        value.exact = value.data if self.shadowed else None
        return self.made(value, op, operands, rounds=False)

    def made(
        self,
        value: Value,
        op: str,
        operands: Sequence[Value],
        origin: Origin = Origin.COMPUTED,
        *,
        rounds: bool = True,
    ) -> Value:
        self.spend(value.data.size)
        if self.shadowed:
            value.exact = self.perturbed(value) if rounds else value.exact
            self.sites.record(value, op, origin, operands)
        return value

    def perturbed(self, value: Value) -> Array:
        if not self.perturber:
            return value.wide
        exact, live = torch.from_numpy(np.array(value.wide)), bool(value.ancestry & self.live)
        return self.perturber.result(exact, torch_dtype(value.dtype), live).numpy()

    def total(self, terms: Value) -> Value:
        """The sum along the first axis, in pairs, as threads take it."""
        real = terms.data
        if terms.valid is not None and self.padded_sum is None:
            valid = terms.lanes(terms.valid, True)
            if np.any((real != 0) & ~valid & valid.any(0)):
                self.padded_sum = current_line()
        while len(real) > 1:
            real = rounded(real[: len(real) // 2] + real[len(real) // 2 :], terms.dtype)
        value = Value(real, terms.dtype)
        if self.shadowed:
            value.exact = self.perturbed(terms).sum(0, keepdims=True)
        return value

    def dot(self, left: Value, right: Value, start: Value, *, tf32: bool) -> Value:
        dtype, operands = start.dtype, (left, right, start)
        self.spend(start.data.size * left.data.shape[-1] // _PRODUCTS_AT_ONCE)
        if not dtype.is_floating():
            wide = start.data.dtype
            value = Value(left.data.astype(wide) @ right.data.astype(wide) + start.data, dtype)
        else:
            a, b = (_in_tf32(v.data) if tf32 else v.data for v in (left, right))
            value = Value(start.data, dtype)
            for first in range(0, a.shape[-1], _PRODUCTS_AT_ONCE):
                terms = slice(first, first + _PRODUCTS_AT_ONCE)
                value.data = rounded(value.data + a[..., terms] @ b[..., terms, :], dtype)
        for operand, axis in ((left, -1), (right, -2)):
            value.after([collapsed(operand, axis)])
        value.after([start], lanewise=start.valid is None or value.valid is None)
        if self.shadowed and dtype.is_floating():
            factors = [self.perturbed(operand.retyped(dtype)) for operand in (left, right)]
            value.exact = factors[0] @ factors[1] + start.wide
            value.exact = self.perturbed(value)
            if site := self.sites.record(value, "tl.dot", Origin.COMPUTED, operands[:2]):
                site.tf32 = tf32
        return value

    def _count_flips(
        self, value: Value, exact: Array, function: Function, operands: Sequence[Value]
    ) -> None:
        self.decided = True
        counted = value.lanes(value.valid, True) & (exact == exact)
        if flips := int(np.count_nonzero((value.data != exact) & counted)):
            self.flips += flips
            for site in self.sites.named(value.sources):
                site.flips += flips
        if self.sites.measuring and not self.fragile:
            first, *others = (operand.wide for operand in operands)
            # A tie between values that were never rounded, such as two inputs, is no accident.
            counted &= sum(operand.data != operand.wide for operand in operands) != 0
            up, down = (function(first * (1 + move), *others) for move in (_TIE, -_TIE))
            self.fragile = bool(((up != down) & counted).any())


def collapsed(value: Value, axis: int) -> Value:
    """What a reduction along `axis` inherits. It holds no numbers."""
    marks = Value(value.data, value.dtype).after([value], lanewise=False)
    if value.valid is not None:
        marks.valid = np.asarray(value.lanes(value.valid, True).any(axis, keepdims=True))
    if value.hazard is not None:
        marks.hazard = value.lanes(value.hazard, 0).max(axis, keepdims=True)
    return marks


def _in_tf32(data: Array) -> Array:
    """The matrix unit ignores the last 13 bits of a float32."""
    words = data.astype(np.float32).view(np.int32) & np.int32(-(2**13))
    return words.view(np.float32).astype(np.float64)
