"""What Triton's front end calls for each op. Types and descriptors are left to Triton's class."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from closecall.shadow.triton import functions, libdevice
from closecall.shadow.triton.accesses import Accesses
from closecall.shadow.triton.arithmetic import Arithmetic
from closecall.shadow.triton.buffers import Memory
from closecall.shadow.triton.sites import Line, current_line
from closecall.shadow.triton.values import (
    TORCH_DTYPES,
    Array,
    Unsupported,
    Value,
    bit_cast,
    moved,
    numpy_dtype,
    rounded,
    truncated,
)
from closecall.types.graph import Origin

Method = Callable[..., Any]


def _lifted(handle: Any) -> Any:
    """Triton's class makes handles of its own for block pointers and descriptors."""
    if handle is None or type(handle) is Value:
        return handle
    return Value(np.asarray(handle.data), getattr(handle, "dtype", tl.int1))


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def __init__(self, memory: Memory, arithmetic: Arithmetic, *, on_device: bool) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.memory, self.arithmetic = memory, arithmetic
        self.accesses = Accesses(memory, arithmetic)
        # The first product that may use TF32 on a GPU.
        self.tf32_line: Line | None = None
        self._on_device = on_device

    def get_null_value(self, dtype: Any) -> Value:
        return self.arithmetic.constant(0, dtype.scalar)

    def get_all_ones_value(self, dtype: Any) -> Value:
        return self.arithmetic.constant(-1, dtype.scalar)

    def create_load(self, pointers: Value, *_: Any) -> Value:
        return self.accesses.load(pointers, None, None)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Value:
        return self.accesses.load(*map(_lifted, (pointers, mask, other)))

    def create_store(self, pointers: Value, value: Value, *_: Any) -> None:
        self.accesses.store(pointers, value, None)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        self.accesses.store(*map(_lifted, (pointers, value, mask)))

    def create_atomic_cas(self, pointers: Value, expected: Value, new: Value, *_: Any) -> Value:
        return self.accesses.atomic("cas", pointers, None, expected, new)

    def create_atomic_rmw(self, op: Any, pointers: Value, new: Value, mask: Value, *_: Any) -> Any:
        name = op.name.lower().removeprefix("f").removeprefix("u")
        return self.accesses.atomic(name, pointers, mask, new)

    def create_addptr(self, pointers: Value, offsets: Value) -> Value:
        width = np.uint64(max(pointers.get_element_ty().primitive_bitwidth // 8, 1))
        return self.arithmetic.integer(
            lambda base, steps: base + steps.astype(np.uint64) * width, pointers, offsets
        )

    def cast_impl(self, source: Value, target: Any, rounding: Any = None) -> Value:
        dtype, arithmetic = target.scalar, self.arithmetic
        if not dtype.is_floating():
            if source.dtype.is_floating():
                return arithmetic.step(
                    "", lambda x: functions.to_integer(x, dtype), source, dtype=dtype
                )
            return arithmetic.integer(lambda x: x.astype(numpy_dtype(dtype)), source, dtype=dtype)
        op = "tl.cast"
        to_type = truncated if getattr(rounding, "name", None) == "RTZ" else rounded
        if dtype.is_fp8():
            return arithmetic.step(op, lambda x: to_type(x, dtype), source, dtype=dtype)
        if (
            source.dtype.is_floating()
            and source.dtype.primitive_bitwidth < dtype.primitive_bitwidth
        ):
            return source.retyped(dtype)
        value = Value(to_type(source.data.astype(np.float64), dtype), dtype).after([source])
        value.exact = source.wide.astype(np.float64) if arithmetic.shadowed else None
        if source.number is not None or (source.data.size == 1 and not source.sources):
            value.number = float(value.wide.flat[0])
            return value
        return arithmetic.made(value, op, [], Origin.MOVED)

    create_fp_to_fp = cast_impl

    def create_bitcast(self, source: Value, target: Any) -> Value:
        dtype = target.scalar
        if dtype.is_ptr() or source.dtype.is_ptr():
            return Value(source.data.view(numpy_dtype(dtype)), dtype).after([source])
        value = Value(bit_cast(source.data, source.dtype, dtype), dtype).after([source])
        if self.arithmetic.shadowed:
            value.exact = value.data if dtype.is_floating() else None
            if not np.array_equal(source.data, source.wide, equal_nan=True):
                # The shadow has no bits to cast.
                self.arithmetic.sites.record(value, "a bit cast", Origin.UNSHADOWED, [])
        return value

    create_int_to_ptr = create_ptr_to_int = create_bitcast

    def create_select(self, condition: Value, first: Value, second: Value) -> Value:
        chosen = condition.data
        value = moved(lambda a, b: np.where(chosen, a, b), first, second).after([condition])
        if first.valid is not None and second.valid is None:
            # As in `where(mask, x, 0)`, which leaves padding what it is.
            value.valid = first.valid & value.lanes(value.valid, True)
        if not value.dtype.is_floating():
            return value
        return self.arithmetic.made(value, "tl.where", (first, second), rounds=False)

    def create_clampf(self, x: Value, low: Value, high: Value, nans: Any) -> Value:
        def clamp(x: Array, low: Array, high: Array) -> Array:
            limited: Array = np.fmin(np.fmax(x, low), high)
            return limited if nans.name == "NONE" else np.where(np.isnan(x), x, limited)

        return self.arithmetic.smooth("tl.clamp", clamp, x, low, high, rounds=False)

    def create_frem(self, x: Value, period: Value) -> Value:
        """The number of whole periods is a decision, and the rest is smooth."""
        arithmetic = self.arithmetic
        turns = arithmetic.step(
            "tl.trunc", lambda a, b: np.rint((a - np.fmod(a, b)) / b), x, period
        )

        def rest(a: Array, b: Array, n: Array) -> Array:
            return np.where(n == 0, a, a - n * b)

        return arithmetic.smooth("tl.fmod", rest, x, period, turns)

    def create_dot(self, left: Value, right: Value, start: Value, precision: Any, _: Any) -> Value:
        tf32 = left.dtype == tl.float32 and precision.name == "TF32"
        if tf32 and self.tf32_line is None:
            self.tf32_line = current_line()
        return self.arithmetic.dot(left, right, start, tf32=tf32 and self._on_device)

    def create_extern_elementwise(
        self, _: str, __: str, symbol: str, operands: list[Value], result: Any, ___: bool
    ) -> Value:
        name, dtype = libdevice.function_name(symbol), result.scalar
        if name == "fmod":
            return self.create_frem(*operands)
        if name in libdevice.SMOOTH:
            return self.arithmetic.smooth(f"tl.{name}", libdevice.SMOOTH[name], *operands)
        step, held = libdevice.STEPS[name], numpy_dtype(dtype)
        return self.arithmetic.step(
            f"tl.{name}", lambda x: step(x).astype(held), *operands, dtype=dtype
        )

    def create_splat(self, block: Any, value: Value) -> Value:
        return self.create_broadcast(value, block.shape)

    def create_broadcast(self, value: Value, shape: Any) -> Value:
        sizes = tuple(map(int, shape))
        return moved(lambda x: np.broadcast_to(x, sizes), value)

    def create_reshape(self, value: Value, shape: Any, _: bool = False) -> Value:
        return moved(lambda x: x.reshape(tuple(map(int, shape)) or 1), value)

    def create_unsplat(self, value: Value) -> Value:
        return self.create_reshape(value, ())

    def create_expand_dims(self, value: Value, axis: int) -> Value:
        return moved(lambda x: np.expand_dims(x, axis), value)

    def create_trans(self, value: Value, order: Any) -> Value:
        return moved(lambda x: np.transpose(x, order), value)

    def create_cat(self, first: Value, second: Value) -> Value:
        return moved(lambda *parts: np.concatenate(parts), first, second)

    def create_join(self, first: Value, second: Value) -> Value:
        return moved(lambda *parts: np.stack(parts, -1), first, second)

    def create_split(self, pairs: Value) -> tuple[Value, Value]:
        first = moved(lambda x: np.atleast_1d(x[..., 0]), pairs)
        return first, moved(lambda x: np.atleast_1d(x[..., 1]), pairs)

    def create_gather(self, source: Value, indices: Value, axis: int) -> Value:
        return moved(lambda x: np.take_along_axis(x, indices.data, axis), source).after([indices])

    def create_histogram(self, data: Value, bins: int, mask: Value | None) -> Value:
        counted = data.data[(data.data >= 0) & (data.data < bins) & (mask is None or mask.data)]
        counts = np.bincount(counted, minlength=bins).astype(np.int32)
        return Value(counts, tl.int32).after([data], lanewise=False)


def _define(names: str, how: str, *given: Any, **options: Any) -> None:
    def method(self: Builder, *operands: Any) -> Any:
        return getattr(self.arithmetic, how)(*given, *operands, **options)

    for name in names.split():
        setattr(Builder, name if name.startswith("get_") else f"create_{name}", method)


def _refusing(what: str) -> Method:
    def method(*_: Any, **__: Any) -> None:
        raise Unsupported(f"uses {what}")

    return method


def _lifting(method: Method) -> Method:
    return lambda *arguments: _lifted(method(*arguments))


def _define_all() -> None:
    for names, function in functions.INTEGER.items():
        _define(names, "integer", function)
    for name, function in functions.COMPARISONS.items():
        _define(f"icmp{name} icmpS{name} icmpU{name}", "integer", function, dtype=tl.int1)
        _define(f"fcmpO{name} fcmpU{name}", "step", "", function, dtype=tl.int1)
    for table in (functions.ROUNDING, functions.NOT_ROUNDING):
        for names, (op, function) in table.items():
            _define(names, "smooth", f"tl.{op}", function, rounds=table is functions.ROUNDING)
    for name in ("floor", "ceil"):
        _define(name, "step", f"tl.{name}", libdevice.STEPS[name])
    for name in TORCH_DTYPES:
        _define(f"get_{name}", "constant", dtype=tl.dtype(name))
    for name in ("create_get_program_id", "create_get_num_programs", "create_make_range"):
        setattr(Builder, name, _lifting(getattr(InterpreterBuilder, name)))
    for name in ("inline_asm", "dot_scaled", "atomic_poll"):
        setattr(Builder, f"create_{name}", _refusing(name))
    for name in ("gather", "scatter", "reduce"):
        setattr(Builder, f"create_descriptor_{name}", _refusing(f"a descriptor's {name}"))


_define_all()
