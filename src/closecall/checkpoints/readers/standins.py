"""Inert records that take the place of pickled objects."""

from typing import Any, ClassVar, Self

import numpy as np


class StandIn:
    """Keeps whatever the pickle hands to a class or function, and does nothing with it."""

    name: ClassVar[str]
    args: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.state, self.items = args, None, dict(kwargs)
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def __repr__(self) -> str:
        return f"<{self.name}>"


def stand_in_for(name: str) -> type[StandIn]:
    return type("StandIn", (StandIn,), {"name": name})


def as_numpy(value: StandIn) -> np.ndarray[Any, Any] | list[Any] | None:
    """The array that NumPy would rebuild, a list if it holds objects, or None for other things."""
    if not value.name.startswith("numpy."):
        return None
    match value.name.rpartition(".")[2], value.args, value.state:
        case "_reconstruct", _, (_, shape, dtype, fortran, data):
            order = "F" if fortran else "C"
        case "_frombuffer", (data, dtype, shape, order), _:
            pass
        case "scalar", (dtype, data), _:
            shape, order = (), "C"
        case _:
            return None
    if isinstance(data, list):
        return data
    described = np.dtype(str(dtype.args[0])).newbyteorder(dtype.state[1])
    array: np.ndarray[Any, Any] = np.frombuffer(data, described)
    return array.reshape(shape[::-1]).T if order == "F" else array.reshape(shape)
