"""Inert records that take the place of pickled objects, and the NumPy arrays among them."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from closecall.checkpoints.readers.raw import dtype_named, elements


class Placeholder:
    """Keeps whatever the pickle hands to a class or function, and does nothing with it."""

    # The module and name of that class or function.
    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, dict(kwargs)
        return self

    def __call__(self, *args: Any) -> "Placeholder":
        """A class method is pickled as a call to `getattr`, whose result is then called."""
        return type(self)(*self.args, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def __repr__(self) -> str:
        return f"<{self.name}>"


def placeholder_class(name: str) -> type[Placeholder]:
    return type("Placeholder", (Placeholder,), {"name": name})


class TensorWithState(NamedTuple):
    """A pickled tensor with attributes. A wrapper subclass has a meta tensor, and all else here."""

    tensor: Tensor
    class_name: str
    state: Any


def attributes(state: Any) -> dict[Any, Any]:
    """An object's pickled state, by name. With `__slots__` it comes as a pair of dicts."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(isinstance(part, dict | None) for part in parts):
        return {name: value for part in parts if part for name, value in part.items()}
    return {"state": state}


def live_fields(value: Any) -> Mapping[Any, Any] | None:
    """A live object's attributes, or else what it would be pickled as."""
    if getattr(value, "__dict__", None) and not hasattr(value, "__slots__"):
        return dict(vars(value))
    try:
        reduced: list[Any] = [*value.__reduce_ex__(4), None]
    except Exception:
        # Generators, locks and native objects each refuse in their own way.
        return None
    args, state = reduced[1:3]
    args = args[1:] if args and args[0] is type(value) else args
    return dict(enumerate(args)) | attributes(state)


def is_module(value: object) -> bool:
    return (
        isinstance(value, Placeholder)
        and isinstance(value.state, dict)
        and {"_parameters", "_buffers", "_modules"} <= value.state.keys()
    )


def as_array(value: Placeholder) -> Any:
    """The array that NumPy or JAX would rebuild, or its objects. None for anything else."""
    if not value.name.startswith(("numpy.", "jax.")):
        return None
    match value.name.rpartition(".")[2], value.args, value.state:
        case ("_reconstruct", _, (_, shape, dtype, fortran, data)) | (
            "_reconstruct_array",
            (_, _, (_, shape, dtype, fortran, data), _),
            _,
        ):
            order = "F" if fortran else "C"
        case "_frombuffer", (data, dtype, shape, order), _:
            pass
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case _:
            return None
    if isinstance(data, list):
        return data if shape else data[0]
    flat = _flat(data.encode("latin1") if isinstance(data, str) else data, dtype)
    if order == "C":
        return flat.reshape(shape)
    return flat.reshape(shape[::-1]).T


def _flat(data: bytes, dtype: Placeholder) -> Any:
    kind = dtype.args[0]
    if isinstance(kind, type) and issubclass(kind, Placeholder):
        # ml_dtypes pickles bfloat16 and the float8s as classes, which have torch's names.
        return elements(memoryview(data), dtype_named(kind.name.rpartition(".")[2]))
    return np.frombuffer(data, _dtype(dtype))


def _dtype(dtype: Placeholder) -> np.dtype[Any]:
    _, byte_order, _, names, fields, *_ = dtype.state
    if not names:
        return np.dtype(str(dtype.args[0])).newbyteorder(byte_order)
    formats = [_dtype(fields[name][0]) for name in names]
    offsets = [fields[name][1] for name in names]
    return np.dtype(
        {"names": names, "formats": formats, "offsets": offsets, "itemsize": dtype.state[5]}
    )
