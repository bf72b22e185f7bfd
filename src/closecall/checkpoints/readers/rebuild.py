"""Our own versions of the functions that torch's pickles call to make tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from closecall.checkpoints.readers.placeholders import TensorWithState, as_array
from closecall.checkpoints.readers.raw import elements, strided

STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QInt32Storage": torch.int32,
    "UntypedStorage": torch.uint8,
}
_QUANTISED = {torch.int8: torch.qint8, torch.uint8: torch.quint8, torch.int32: torch.qint32}

Sizes = Sequence[int]


class Storage:
    """Bytes that several tensors may view."""

    def __init__(self, data: memoryview, dtype: torch.dtype) -> None:
        self.data, self.dtype = data, dtype
        self._flat: dict[torch.dtype, Tensor] = {}

    def flat(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self._flat:
            self._flat[dtype] = elements(self.data, dtype)
        return self._flat[dtype]


def _tensor(storage: Storage, offset: int, shape: Sizes, strides: Sizes, *rest: Any) -> Tensor:
    return _tensor_of_dtype(storage, offset, shape, strides, None, None, storage.dtype, *rest[2:])


def _tensor_of_dtype(
    storage: Storage,
    offset: int,
    shape: Sizes,
    strides: Sizes,
    _requires_grad: object,
    _hooks: object,
    dtype: torch.dtype,
    flags: dict[str, bool] | None = None,
) -> Tensor:
    tensor = strided(storage.flat(dtype), offset, shape, strides)
    if flags and flags.get("conj"):
        tensor = tensor.conj()
    return -tensor if flags and flags.get("neg") else tensor


def _quantised(
    storage: Storage, offset: int, shape: Sizes, strides: Sizes, scheme: Sequence[Any], *_: Any
) -> Tensor:
    levels, dtype = _tensor(storage, offset, shape, strides), _QUANTISED[storage.dtype]
    if len(scheme) == 3:
        _, scale, zero = scheme
        values = (levels.double() - zero) * scale
        quantised: Tensor = torch.quantize_per_tensor(values.float(), scale, zero, dtype)
        return quantised
    scales, zeros = (torch.as_tensor(part, device="cpu") for part in scheme[1:3])
    axis = scheme[3]
    values = ((levels.double().movedim(axis, -1) - zeros) * scales).movedim(-1, axis)
    return torch.quantize_per_channel(values.float(), scales, zeros, axis, dtype)


def _sparse(layout: torch.layout, parts: Sequence[Any]) -> Tensor:
    # Unchecked indices would let a damaged file write outside the dense tensor.
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], parts[2], check_invariants=True)
    return torch.sparse_compressed_tensor(
        parts[0], parts[1], parts[2], parts[3], layout=layout, check_invariants=True
    )


@functools.cache
def _layout(name: str) -> torch.layout:
    layouts = {str(value): value for value in vars(torch).values() if type(value) is torch.layout}
    return layouts[name]


def _from_device(data: Any, dtype: torch.dtype, *_: Any) -> Tensor:
    return torch.as_tensor(data if isinstance(data, Tensor) else as_array(data), dtype, "cpu")


def _without_storage(dtype: torch.dtype, shape: Sizes, *_: Any) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _subclass(rebuild: Callable[..., Any], kind: Any, args: Sequence[Any], state: Any) -> Any:
    return TensorWithState(rebuild(*args), kind.name.rpartition(".")[2], state)


def _parameter(data: Any, _requires_grad: object, _hooks: object, state: Any) -> Any:
    return TensorWithState(data, "Parameter", state) if isinstance(data, Tensor) else data


def _first(value: Any, *_: Any) -> Any:
    return value


REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    "torch._utils._rebuild_qtensor": _quantised,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_meta_tensor_no_storage": _without_storage,
    "torch._utils._rebuild_wrapper_subclass": lambda _class, *args: _without_storage(*args),
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.serialization._get_layout": _layout,
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch.jit._pickle.restore_type_tag": _first,
    "torch.jit._pickle.build_intlist": _first,
    "torch.jit._pickle.build_doublelist": _first,
    "torch.jit._pickle.build_boollist": _first,
    "torch.jit._pickle.build_tensorlist": _first,
}
