"""A digest of the ops that a program runs, with their scalars and how they are wired.

Two sides with equal digests and equal weights compute the same function, so their equal bits are no
luck. It costs far less than a shadow run.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, UntypedStorage

from closecall.host.global_state import stream_position
from closecall.measure.fingerprints import hash_values
from closecall.shadow import families, private
from closecall.shadow.call import Call, map_tensors, tensors_in
from closecall.shadow.escapes import noticing_escapes, noticing_reads, uncompiled
from closecall.shadow.provenance import Prior, Provenance
from closecall.shadow.storage import geometry
from closecall.types.bits import CACHED_ELEMENTS


class OpList(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self,
        inputs: Mapping[str, Tensor],
        named: Mapping[str, Tensor],
        provenance: Provenance | None = None,
    ) -> None:
        """With a `provenance` the inputs are a call's own, which it is expected to read."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._hash, self._ops, self._complete = hashlib.sha256(), 0, True
        self._provenance = provenance or Provenance(Prior())
        self._origins = weakref.WeakKeyDictionary[UntypedStorage, object]()
        # Memory that no op has written to. If it is read, a kernel has done so out of sight.
        self._blank = weakref.WeakSet[UntypedStorage]()
        # Likewise, an input that no op reads may have been given to an extension.
        self._unread: set[UntypedStorage] = set()
        for tensor in filter(private.has_storage, named.values()):
            self._provenance.declare_constant(tensor)
            # The judge has compared the weights. Small ones are cheap to tell apart here as well.
            if tensor.numel() > CACHED_ELEMENTS:
                self._origins[tensor.untyped_storage()] = "weight"
        for name, tensor in inputs.items():
            if private.has_storage(tensor):
                self._origins[tensor.untyped_storage()] = name
                if provenance and tensor.numel():
                    self._unread.add(tensor.untyped_storage())

    @property
    def digest(self) -> bytes | None:
        """None if part of the program may have run out of the dispatcher's sight."""
        return self._hash.digest() if self._complete and not self._unread else None

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        private.admit_higher_order_ops(OpList)
        start = stream_position()
        with uncompiled(), noticing_escapes(self, self), noticing_reads(self, self._read_out), self:
            yield
        # To put a generator back is no op, but it changes what the next call draws.
        self._hash.update(bytes([stream_position() != start]))

    def returned(self, tensor: Tensor) -> None:
        self._hash.update(repr(self._origin(tensor)).encode())
        self._values_used([tensor])

    def escaped(self, tensor: Tensor, label: str) -> None:
        self._complete = False

    def launched(self, label: str, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        self._complete = False
        return run()

    def replayed(self, label: str) -> None:
        self._complete = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The body of a higher-order op, such as `cond`, is a function that has no text to compare.
        self._complete &= isinstance(func, private.Op)
        # The profiler's marks compute nothing, and their text holds an address.
        if not self._complete or func.namespace == "profiler":
            return func(*args, **kwargs)
        call = Call(func, args, kwargs)
        if call.plan.family in families.FROM_PYTHON and private.has_storage(args[0]):
            self._provenance.made_from_python(args[0])
        text = repr((str(func), map_tensors(self._origin, (args, *kwargs.items()))))
        self._hash.update(text.encode())
        if not call.plan.view and (self._unread or self._blank):
            self._values_used(call.operands())
        returned = func(*args, **kwargs)
        self._ops += 1
        for position, tensor in enumerate(filter(private.has_storage, call.outputs(returned))):
            storage = tensor.untyped_storage()
            self._origins[storage] = self._ops, position
            if call.plan.family in families.ALLOCATES and tensor.numel():
                self._blank.add(storage)
            elif not call.plan.view:
                self._blank.discard(storage)
        if call.plan.reads_values and not (tensors_in(returned) or isinstance(returned, bool)):
            self._provenance.data_was_read = True
        return returned

    def _read_out(self, tensor: Tensor | None) -> None:
        """Lengths and ids are often read into Python. Floats are on their way to a kernel."""
        self._provenance.data_was_read = True
        self._complete &= tensor is not None and not tensor.is_floating_point()

    def _values_used(self, tensors: list[Tensor]) -> None:
        for tensor in filter(private.has_storage, tensors):
            self._unread.discard(tensor.untyped_storage())
            self._complete &= tensor.untyped_storage() not in self._blank

    def _origin(self, tensor: Tensor) -> object:
        if not private.has_storage(tensor):
            self._complete = False
            return None
        storage, provenance = tensor.untyped_storage(), self._provenance
        if storage not in self._origins:
            if not provenance.is_declared(tensor):
                self._complete &= provenance.maker_of(tensor, floats_left=False) is None
            self._origins[storage] = hash_values(tensor)
        return self._origins[storage], geometry(tensor)
