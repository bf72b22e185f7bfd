"""`tl.reduce` and `tl.associative_scan`, as trees of ops on whole blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from closecall.shadow.triton.arithmetic import Arithmetic, collapsed
from closecall.shadow.triton.values import Array, Value, moved

# The usual reductions, by the name of the function with which Triton combines two values.
_DIRECT: dict[str, Any] = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}


def as_tensor(value: Value, shape: Sequence[int]) -> Any:
    return tl.tensor(value, tl.block_type(value.dtype, list(shape)) if shape else value.dtype)


def reduce(
    arithmetic: Arithmetic, input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any
) -> Any:
    tensors = _several(input)
    shape, axis = tensors[0].handle.data.shape, getattr(axis, "value", axis)
    gone = range(len(shape)) if axis is None else [range(len(shape))[axis]]
    shape = tuple(1 if i in gone else n for i, n in enumerate(shape) if keep_dims or i not in gone)

    def axis_first(x: Array) -> Array:
        return x.ravel() if axis is None else np.moveaxis(x, axis, 0)

    values = [moved(axis_first, tensor.handle) for tensor in tensors]
    valid = collapsed(values[0], 0).valid
    if combine_fn.fn.__module__.startswith("triton.") and combine_fn.__name__ in _DIRECT:
        values = [_direct(arithmetic, _DIRECT[combine_fn.__name__], values[0])]
    while len(values[0].data) > 1:
        evens, odds = (_sliced(values, slice(start, None, 2)) for start in (0, 1))
        values = _combined(combine_fn, evens, odds)
    for value in values:
        value.valid = valid
    results = [as_tensor(moved(lambda x: x.reshape(shape or 1), v), shape) for v in values]
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    axis, order = getattr(axis, "value", axis), slice(None, None, -1 if reverse else 1)
    tensors = _several(input)
    values = [moved(lambda x: np.moveaxis(x, axis, 0)[order], t.handle) for t in tensors]
    for reach in (2**level for level in range((len(values[0].data) - 1).bit_length())):
        # Rolled, not cut, because the sizes of a block are powers of two.
        earlier = [moved(functools.partial(np.roll, shift=reach, axis=0), v) for v in values]
        new = _sliced(_combined(combine_fn, earlier, values), slice(reach, None))
        done = _sliced(values, slice(reach))
        values = [moved(lambda *x: np.concatenate(x), *two) for two in zip(done, new, strict=True)]
    results = []
    for value, tensor in zip(values, tensors, strict=True):
        value = moved(lambda x: np.moveaxis(x[order], 0, axis), value)
        value.valid = tensor.handle.valid
        results.append(as_tensor(value, value.data.shape))
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def _several(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, tl.tensor) else list(tensors)


def _sliced(values: list[Value], part: slice) -> list[Value]:
    return [moved(lambda x: x[part], value) for value in values]


def _combined(function: Callable[..., Any], first: list[Value], second: list[Value]) -> list[Value]:
    shape = first[0].data.shape
    results = _several(function(*(as_tensor(value, shape) for value in (*first, *second))))
    return [moved(lambda x: np.broadcast_to(x, shape), result.handle) for result in results]


def _direct(arithmetic: Arithmetic, function: Any, terms: Value) -> Value:
    arithmetic.spend(2 * terms.data.size)
    if function is np.add and terms.dtype.is_floating():
        value = arithmetic.total(terms)
    else:
        along = functools.partial(function.reduce, keepdims=True, dtype=terms.data.dtype)
        value = Value(along(terms.data), terms.dtype)
        value.exact = None if terms.exact is None else along(terms.exact)
    return value.after([collapsed(terms, 0)])
