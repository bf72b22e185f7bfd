"""A block of numbers in an interpreted kernel, with its real and its exact values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

Array = NDArray[Any]

# Triton's name for an element type -> torch's.
TORCH_DTYPES: dict[str, torch.dtype] = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "int1": torch.bool,
    **{
        f"{u}int{bits}": getattr(torch, f"{u}int{bits}")
        for u in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


class Unsupported(Exception):
    """The interpreter cannot follow this launch. The message completes "The kernel ..."."""


class Value:
    """Stands in for the `TensorHandle` of Triton's interpreter. A scalar has the shape (1,).

    Every float is held as float64, and `data` is rounded to the declared type after each op.
    Triton's own interpreter cannot serve for that: it truncates to bfloat16, and computes on the
    bit patterns.
    """

    __slots__ = ("ancestry", "data", "dtype", "exact", "hazard", "number", "sources", "valid")

    def __init__(self, data: Array, dtype: Any, exact: Array | None = None) -> None:
        self.data, self.dtype = data, dtype
        # None for integers, and in a run without a shadow.
        self.exact = exact
        # False in the lanes that only pad a block, as the masks of loads tell. None if none do.
        self.valid: Array | None = None
        # Not zero in lanes whose value is undefined: an index into `Memory.hazards`.
        self.hazard: Array | None = None
        # One bit for each site that it comes from: directly, and at any distance.
        self.sources = self.ancestry = 0
        # Set if it is one number of the program, such as an epsilon.
        self.number: float | None = None

    @property
    def wide(self) -> Array:
        return self.data if self.exact is None else self.exact

    def after(self, operands: Sequence["Value"], *, lanewise: bool = True) -> "Value":
        """Marks it as computed from `operands`."""
        for operand in operands:
            self.sources |= operand.sources
            self.ancestry |= operand.ancestry
            if lanewise and (valid := operand.valid) is not None:
                self.valid = valid if self.valid is None else self.valid & valid
            if lanewise and (hazard := operand.hazard) is not None:
                self.hazard = hazard if self.hazard is None else np.maximum(self.hazard, hazard)
        return self

    def retyped(self, dtype: Any) -> "Value":
        same = Value(self.data, dtype, self.exact).after([self])
        same.number = self.number
        return same

    def lanes(self, marks: Array | None, default: int) -> Array:
        """`valid` or `hazard`, with an entry for every lane."""
        return np.broadcast_to(np.asarray(default) if marks is None else marks, self.data.shape)

    def __bool__(self) -> bool:
        return bool(self.data.all())

    def clone(self) -> "Value":
        return moved(np.copy, self)

    def get_element_ty(self) -> Any:
        return getattr(self.dtype, "element_ty", self.dtype)

    def set_attr(self, key: str, value: object) -> None:
        """Hints such as `tl.multiple_of` do not change values."""


def moved(move: Callable[..., Any], *operands: Value) -> Value:
    """The same elements in other lanes."""
    first = operands[0]
    result = Value(move(*[operand.data for operand in operands]), first.dtype)
    if first.exact is not None:
        result.exact = move(*[operand.wide for operand in operands])
    if any(operand.valid is not None for operand in operands):
        result.valid = move(*[operand.lanes(operand.valid, True) for operand in operands])
    if any(operand.hazard is not None for operand in operands):
        result.hazard = move(*[operand.lanes(operand.hazard, 0) for operand in operands])
    result.number = first.number if len(operands) == 1 else None
    return result.after(operands, lanewise=False)


def torch_dtype(dtype: Any) -> torch.dtype:
    if dtype.name not in TORCH_DTYPES:
        raise Unsupported(f"uses the type {dtype}")
    return TORCH_DTYPES[dtype.name]


def numpy_dtype(dtype: Any) -> Any:
    """How values of this type are held."""
    if dtype.is_ptr():
        return np.uint64
    return np.float64 if dtype.is_floating() else bool if dtype == tl.int1 else dtype.name


def rounded(data: Array, dtype: Any) -> Array:
    """Float64 values, rounded to the nearest that `dtype` holds."""
    if (name := dtype.name) == "fp64":
        return data
    if name in ("fp32", "fp16"):
        return data.astype(np.float32 if name == "fp32" else np.float16).astype(np.float64)
    narrow = torch_dtype(dtype)
    if narrow.itemsize == 1:
        # A GPU saturates on the way to an 8-bit float.
        data = data.clip(torch.finfo(narrow).min, torch.finfo(narrow).max)
    return torch.from_numpy(np.array(data)).to(narrow).double().numpy()


def bit_cast(data: Array, source: Any, target: Any) -> Array:
    held = torch.from_numpy(np.array(data)).to(torch_dtype(source)).view(torch_dtype(target))
    return (held.double() if target.is_floating() else held).numpy()


def truncated(data: Array, dtype: Any) -> Array:
    """Rounded towards zero."""
    nearest, word = rounded(data, dtype), getattr(tl, f"int{dtype.primitive_bitwidth}")
    return bit_cast(bit_cast(nearest, dtype, word) - (abs(nearest) > abs(data)), word, dtype)
