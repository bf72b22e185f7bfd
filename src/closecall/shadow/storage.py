"""The float64 twin of each storage. A view is the same strides over it, so aliasing comes free."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from closecall.model.bits import as_bits
from closecall.model.dtypes import is_float
from closecall.shadow import private
from closecall.shadow.call import shadow_device, wide_dtype, widen

Geometry = tuple[torch.Size, tuple[int, ...], int, torch.dtype]


def geometry(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype


def component(dtype: torch.dtype) -> torch.dtype:
    """A complex storage is a storage of pairs of real numbers."""
    return dtype.to_real() if dtype.is_complex else dtype


def laid_over(storage: UntypedStorage, like: Tensor, dtype: torch.dtype) -> Tensor:
    """The elements of `storage` at the positions that `like` has in its own."""
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def whole(storage: UntypedStorage, dtype: torch.dtype) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, 0, (storage.nbytes() // dtype.itemsize,), (1,))


def distinct(like: Tensor) -> tuple[slice, ...]:
    """An expanded tensor cannot be copied into; its first slices hold all of its values."""
    return tuple(slice(None) if step else slice(1) for step in like.stride())


def covers_storage(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()


def _copy(target: Tensor, values: Tensor) -> None:
    if 0 in target.stride():
        target, values = target[distinct(target)], values.expand_as(target)[distinct(target)]
    target.copy_(values)


@dataclass(slots=True)
class Cell:
    """What is known about one storage. It must not refer to it, or that would never be freed."""

    dtype: torch.dtype
    # The last op to write here, and the views taken since.
    node: int = -1
    views: dict[Geometry, int] = field(default_factory=dict)
    # None while the exact values are the real ones: weights are widened at use, not stored twice.
    exact: UntypedStorage | None = None
    # The real bytes after the last write that was seen. Raw pointers leave `_version` alone.
    snapshot: UntypedStorage | None = None

    def read(self, real: Tensor) -> Tensor:
        if self.exact is None or not is_float(real):
            return widen(real)
        return private.with_lazy_bits_of(real, laid_over(self.exact, real, wide_dtype(real.dtype)))

    def materialise(self, real: Tensor) -> None:
        """Give the storage exact values of its own, and follow it if it has grown."""
        storage = real.untyped_storage()
        length = storage.nbytes() // self.dtype.itemsize
        if self.dtype.is_floating_point and (
            self.exact is None or self.exact.nbytes() < 8 * length
        ):
            values = widen(whole(storage, self.dtype))
            if self.exact is not None:
                known = whole(self.exact, torch.float64)
                values[: len(known)] = known
            self.exact = values.untyped_storage()

    def write(self, real: Tensor, exact: Tensor) -> None:
        self.materialise(real)
        _copy(self.read(real), exact)

    def adopt(self, real: Tensor, exact: Tensor) -> None:
        """Take over a fresh result, without a copy where it is laid out as the real one is."""
        if (
            geometry(exact)[:3] == geometry(real)[:3]
            and exact.dtype == wide_dtype(real.dtype)
            and exact.device == shadow_device(real.device)
            and (exact.is_conj(), exact.is_neg()) == (real.is_conj(), real.is_neg())
            and covers_storage(real)
        ):
            self.exact = exact.untyped_storage()
        else:
            self.write(real, exact)

    def remember(self, real: Tensor) -> None:
        storage = real.untyped_storage()
        if self.snapshot is None or self.snapshot.nbytes() != storage.nbytes():
            self.snapshot = whole(storage, torch.uint8).clone().untyped_storage()
        else:
            _copy(laid_over(self.snapshot, real, real.dtype), laid_over(storage, real, real.dtype))

    def resized(self, real: Tensor) -> None:
        if self.exact is not None:
            self.materialise(real)
        if self.snapshot is not None:
            self.remember(real)

    def duplicate(self, real: Tensor) -> "Cell":
        """The cell of a storage into which this one's bytes were copied."""
        exact = None if self.exact is None else whole(self.exact, torch.float64).clone()
        cell = Cell(self.dtype, self.node, dict(self.views))
        cell.exact = None if exact is None else exact.untyped_storage()
        cell.remember(real)
        return cell

    def was_overwritten(self, real: Tensor) -> bool:
        if self.snapshot is None:
            return False
        storage = real.untyped_storage()
        if self.snapshot.nbytes() != storage.nbytes():
            return True
        if covers_storage(real):
            dtype = torch.int64 if storage.nbytes() % 8 == 0 else torch.uint8
            return not torch.equal(whole(self.snapshot, dtype), whole(storage, dtype))
        then, now = (as_bits(laid_over(s, real, real.dtype)) for s in (self.snapshot, storage))
        return not torch.equal(then, now)

    def restart(self, real: Tensor) -> None:
        """Start the shadow again from the real values, wherever unseen code has changed them."""
        storage, snapshot = real.untyped_storage(), self.snapshot
        if (
            self.exact is not None
            and snapshot is not None
            and snapshot.nbytes() == storage.nbytes()
        ):
            now = whole(storage, self.dtype)
            changed = as_bits(now) != as_bits(whole(snapshot, self.dtype))
            exact = whole(self.exact, torch.float64)[: len(now)]
            exact.copy_(torch.where(changed.to(exact.device), widen(now), exact))
        else:
            self.exact = None
        self.snapshot = None
        self.remember(real)
