"""Moving real values just far enough that every rounding after them falls anew."""

from torch import Tensor

from closecall.model.dtypes import roundoff
from closecall.shadow import private
from closecall.shadow.call import widen
from closecall.shadow.noise import moved_by_value

# A few last places of a half-precision value. Wider types get a floor that also redraws the
# rounding of any half-precision step hidden inside.
_LAST_PLACES = 8
_FLOOR = 2.0**-9


def jitter(tensor: Tensor, seed: int) -> None:
    """In place. The move depends on the value alone, so both sides get the same."""
    if private.has_storage(tensor) and tensor.is_floating_point():
        size = max(_LAST_PLACES * roundoff(tensor.dtype), _FLOOR)
        distinct = tuple(slice(None) if step else slice(1) for step in tensor.stride())
        values = tensor.detach()[distinct]
        wide = widen(values)
        moved = moved_by_value(wide, size, seed).to(values.dtype)
        values.copy_(
            moved.where((wide != wide.round()) & moved.isfinite(), values.to(moved.device))
        )
