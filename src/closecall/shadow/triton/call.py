"""One launch of a kernel, as the side asked for it."""

from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    kernel: Any
    parameters: dict[str, Any]
    grid: tuple[int, ...]
    # Whether a GPU gives the real results.
    on_device: bool

    @property
    def outline(self) -> object:
        """What decides where it reads and writes, apart from the data."""
        return self.kernel.fn, self.grid, _outline(tuple(self.parameters.values()))


def _outline(value: Any) -> object:
    if isinstance(value, Tensor):
        room = value.untyped_storage().nbytes(), value.storage_offset()
        return value.dtype, value.shape, value.stride(), room
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    return value if isinstance(value, int | str) else type(value)
