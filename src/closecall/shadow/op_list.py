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

from closecall.shadow import private
from closecall.shadow.call import map_tensors, tensors_in
from closecall.shadow.escapes import noticing_escapes, uncompiled
from closecall.shadow.measure import hash_values
from closecall.shadow.storage import geometry
from closecall.types.bits import CACHED_ELEMENTS


class OpList(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, inputs: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._hash, self._ops, self._complete = hashlib.sha256(), 0, True
        self._origins = weakref.WeakKeyDictionary[UntypedStorage, object]()
        for tensor in filter(private.has_storage, state.values()):
            # The judge has compared the weights. Small ones are cheap to tell apart here as well.
            if tensor.numel() > CACHED_ELEMENTS:
                self._origins[tensor.untyped_storage()] = "weight"
        for name, tensor in inputs.items():
            if private.has_storage(tensor):
                self._origins[tensor.untyped_storage()] = name

    @property
    def digest(self) -> bytes | None:
        """None if part of the program ran out of the dispatcher's sight."""
        return self._hash.digest() if self._complete else None

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        private.admit_higher_order_ops(OpList)
        with uncompiled(), noticing_escapes(self, self), self:
            yield

    def returned(self, tensor: Tensor) -> None:
        self._hash.update(repr(self._origin(tensor)).encode())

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
        call = str(func), map_tensors(self._origin, (args, *kwargs.items()))
        self._hash.update(repr(call).encode())
        returned = func(*args, **kwargs)
        self._ops += 1
        for position, tensor in enumerate(filter(private.has_storage, tensors_in(returned))):
            self._origins[tensor.untyped_storage()] = self._ops, position
        return returned

    def _origin(self, tensor: Tensor) -> object:
        if not private.has_storage(tensor):
            self._complete = False
            return None
        storage = tensor.untyped_storage()
        if storage not in self._origins:
            self._origins[storage] = hash_values(tensor)
        return self._origins[storage], geometry(tensor)
