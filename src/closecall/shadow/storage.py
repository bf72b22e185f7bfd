"""The float64 shadow of each storage. A view has the same strides over it, so aliases agree."""

import ctypes
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from closecall.host.allocation import copy_of
from closecall.host.checksums import checksum
from closecall.shadow import private
from closecall.shadow.call import wide_dtype, widen
from closecall.types import devices
from closecall.types.bits import CACHED_ELEMENTS, as_bits, same_bits, same_memory
from closecall.types.devices import float64_device
from closecall.types.precision import is_float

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
    return tensor.nbytes == tensor.untyped_storage().nbytes()


def _copy(target: Tensor, values: Tensor) -> None:
    if 0 in target.stride():
        target, values = target[distinct(target)], values.expand_as(target)[distinct(target)]
    target.copy_(values)


def _differ(before: int | Tensor, now: int | Tensor) -> bool | Tensor:
    if isinstance(before, Tensor) and isinstance(now, Tensor):
        return before.shape != now.shape or before.ne(now).any()
    return before != now


def copy_of_storage(real: Tensor) -> UntypedStorage:
    storage = real.untyped_storage()
    size = storage.nbytes()
    if not real.is_cpu or not 0 < size <= CACHED_ELEMENTS:
        return copy_of(whole(storage, torch.uint8)).untyped_storage()
    # For a small tensor, going through the dispatcher takes longer than the copy.
    copy = UntypedStorage(size, device="cpu")
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), size)
    return copy


@dataclass(slots=True)
class ShadowStorage:
    """What is known about one storage. It must not refer to it, or that would never be freed."""

    dtype: torch.dtype
    # The last op to write here, and the views taken since.
    node: int = -1
    views: dict[Geometry, int] = field(default_factory=dict)
    # None while the exact values are the real ones: weights are widened at use, not stored twice.
    exact: UntypedStorage | None = None
    # Where `exact` is None: the values from which the real ones were rounded, laid out alike.
    finer: Tensor | None = None
    # The real bytes after the last write that was seen. Raw pointers leave `_version` alone.
    snapshot: UntypedStorage | None = None
    # In place of `snapshot`, for as long as the storage is only written and read whole.
    checksum: int | Tensor | None = None
    # A result, or the other side's run, has `exact` too. It is copied before it is written to.
    borrowed: bool = False
    # The latest view of `exact`, with the geometry of its real one. Most values are read whole.
    _latest: tuple[Geometry, Tensor] | None = None

    def read(self, real: Tensor) -> Tensor:
        if self.exact is None or not is_float(real):
            return widen(self._unrounded(real))
        if self._latest and self._latest[0] == geometry(real):
            return private.with_lazy_bits_of(real, self._latest[1])
        return private.with_lazy_bits_of(real, laid_over(self.exact, real, wide_dtype(real.dtype)))

    def peek(self, real: Tensor) -> Tensor | None:
        """The exact values as they are held, not to be written to. None if they are the real."""
        if self.exact is not None:
            return self.read(real)
        return None if self.finer is None else self._unrounded(real)

    def override(self, real: Tensor, finer: Tensor) -> None:
        """Start from `finer`, without a float64 copy of it where the layouts allow."""
        alike = geometry(finer)[:3] == geometry(real)[:3] and finer.device == real.device
        plain = all(t.is_floating_point() and covers_storage(t) for t in (real, finer))
        if alike and plain and self.exact is None and 0 not in real.stride():
            self.finer = finer
        else:
            self.write(real, finer)

    def forget(self) -> None:
        """From here on the exact values are the real ones."""
        self.exact = self.finer = self._latest = None

    def _unrounded(self, real: Tensor) -> Tensor:
        if self.finer is None or not is_float(real):
            return real
        dtype = self.finer.dtype.to_complex() if real.is_complex() else self.finer.dtype
        return private.with_lazy_bits_of(real, laid_over(self.finer.untyped_storage(), real, dtype))

    def materialise(self, real: Tensor) -> None:
        """Give the storage exact values of its own, and follow it if it has grown."""
        # An op that writes may also resize the tensor that it is given.
        self._latest = None
        if self.borrowed and self.exact is not None:
            self.exact = copy_of(whole(self.exact, torch.float64)).untyped_storage()
        storage, self.borrowed = real.untyped_storage(), False
        length = storage.nbytes() // self.dtype.itemsize
        if self.dtype.is_floating_point and (
            self.exact is None or self.exact.nbytes() < 8 * length
        ):
            values = widen(whole(storage, self.dtype))
            if self.exact is not None:
                known = whole(self.exact, torch.float64)
                values[: len(known)] = known
            elif self.finer is not None:
                known = whole(self.finer.untyped_storage(), self.finer.dtype)[:length]
                values[: len(known)] = known
            self.exact, self.finer = values.untyped_storage(), None

    def write(self, real: Tensor, exact: Tensor) -> None:
        self.materialise(real)
        _copy(self.read(real), exact)

    def adopt(self, real: Tensor, exact: Tensor) -> None:
        """Take over a fresh result, without a copy where it is laid out as the real one is."""
        layout = geometry(real)
        if (
            geometry(exact) == (*layout[:3], wide_dtype(real.dtype))
            and (exact.is_cpu if real.is_cpu else exact.device == float64_device(real.device))
            and not (exact.is_conj() or exact.is_neg() or real.is_conj() or real.is_neg())
            and covers_storage(real)
        ):
            self.exact, self._latest = exact.untyped_storage(), (layout, exact)
        else:
            self.write(real, exact)

    def remember_checksum(self, real: Tensor) -> None:
        if self.snapshot is None and covers_storage(real):
            self.checksum = checksum(real)
        else:
            self.remember(real)

    def remember(self, real: Tensor) -> None:
        storage, self.checksum = real.untyped_storage(), None
        if self.snapshot is None or self.snapshot.nbytes() != storage.nbytes():
            self.snapshot = copy_of_storage(real)
        else:
            _copy(laid_over(self.snapshot, real, real.dtype), laid_over(storage, real, real.dtype))

    def resized(self, real: Tensor) -> None:
        if self.exact is not None or self.finer is not None:
            self.materialise(real)
        if self.snapshot is not None or self.checksum is not None:
            self.remember(real)

    def duplicate(self, real: Tensor) -> "ShadowStorage":
        """The shadow of a storage into which this one's bytes were copied."""
        exact = None if self.exact is None else whole(self.exact, torch.float64).clone()
        shadow = ShadowStorage(self.dtype, self.node, dict(self.views), finer=self.finer)
        shadow.exact = None if exact is None else exact.untyped_storage()
        shadow.remember(real)
        return shadow

    def was_overwritten(self, real: Tensor) -> bool | Tensor:
        """The answer of an accelerator is left there."""
        storage = real.untyped_storage()
        if self.checksum is not None:
            changed = _differ(self.checksum, checksum(real))
            if not covers_storage(real) and changed is not True:
                # A loop over slices must not read the whole storage for each of them.
                self.remember(real)
            return changed
        if self.snapshot is None:
            return False
        if self.snapshot.nbytes() != storage.nbytes():
            return True
        if not covers_storage(real):
            before, now = (laid_over(s, real, real.dtype) for s in (self.snapshot, storage))
        elif devices.is_accelerator(real):
            before, now = (whole(s, torch.uint8) for s in (self.snapshot, storage))
        else:
            return not same_memory(self.snapshot.data_ptr(), storage.data_ptr(), storage.nbytes())
        if devices.is_accelerator(real):
            return _differ(as_bits(before), as_bits(now))
        return not same_bits(before, now)

    def restart(self, real: Tensor) -> None:
        """Start the shadow again from the real values, wherever other code has changed them."""
        if self.finer is not None or self.borrowed:
            self.materialise(real)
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
            self.forget()
        self.snapshot = None
        self.remember(real)
