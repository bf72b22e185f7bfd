"""The observer of one rank. Every rank of a process group must run under one."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow import private as torch_private
from closecall.shadow.call import Call, tensors_in
from closecall.shadow.collectives import private
from closecall.shadow.collectives.dtensors import with_local
from closecall.shadow.collectives.exchanges import Exchanges
from closecall.shadow.memory import Named
from closecall.shadow.observer import Observer
from closecall.shadow.private import Op
from closecall.shadow.storage import component, whole
from closecall.types.graph import Origin
from closecall.types.precision import is_float
from closecall.types.trace import Result, RunRequest

# They hand back their operand, whose values may not have arrived yet.
_HANDLES = ("_c10d_functional.wait_tensor", "_c10d_functional._wrap_tensor_autograd")


class RankObserver(Observer):
    def __init__(
        self,
        request: RunRequest,
        named: Iterable[Named],
        module_names: Mapping[int, str],
        *,
        keeps_copies: bool = True,
    ) -> None:
        named = [entry._replace(tensor=private.local(entry.tensor)) for entry in named]
        # Each rank has near-ties of its own, so all keep the real side of them.
        super().__init__(
            dataclasses.replace(request, follow=False),
            named,
            module_names,
            keeps_copies=keeps_copies,
        )
        self.exchanges = Exchanges(self.memory, self.places, self._unshadowed)
        self._emptied: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        torch_private.admit_higher_order_ops(type(self))
        with self._noticing_freed_memory(), super().watching():
            yield

    def result(self, tensor: Tensor) -> Result:
        """Both values of a DTensor are DTensors. The node is that of this rank's part."""
        part = private.local(tensor)
        self.exchanges.arrive([part])
        self._start_if_emptied([part])
        found = super().result(part)
        if not private.is_dtensor(tensor):
            return found
        exact = None if found.exact is None else with_local(tensor, found.exact)
        return Result(with_local(tensor, found.real), exact, found.node)

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if private.working_out_shapes():
            return func(*args, **(kwargs or {}))
        if not isinstance(func, Op):
            return super().__torch_dispatch__(func, types, args, kwargs)
        call = Call(func, args, kwargs or {})
        tensors, label = call.tensors(), call.plan.label
        if any(map(torch_private.is_subclass, tensors)):
            return super().__torch_dispatch__(func, types, args, kwargs)
        if label in _HANDLES:
            return call.run()
        self.exchanges.arrive(tensors)
        self._start_if_emptied(tensors)
        if label.startswith("c10d."):
            return self.exchanges.run(call)
        if label == "aten.empty" and len(call["size"]) == 1 and call["dtype"] is not None:
            return self._allocate(call)
        if label == "fsdp.all_gather_copy_in":
            # A mixed-precision policy declares its dtype just as autocast does.
            dtype = call["dtype"] or call["all_gather_output"].dtype  # The first in torch 2.8.
            if dtype.is_floating_point:
                self.autocast.add(dtype)
        elif call.plan.builtin and torch_private.running_backward_node() is not None:
            self._start_buckets(call)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _allocate(self, call: Call) -> Any:
        """Measuring FSDP's large flat buffers before anything is in them is slow."""
        buffer = call.run()
        if torch_private.has_storage(buffer):
            self._start_blank(buffer, poison=True)
        return buffer

    def _start_buckets(self, call: Call) -> None:
        """DDP's buckets still hold the last run's gradients, which would pass for constants."""
        for tensor in tensors_in([call[name] for name in call.plan.unread & {*call.plan.written}]):
            if torch_private.has_storage(tensor) and not self.memory.knows(tensor):
                self._start_blank(tensor)

    def _start_if_emptied(self, tensors: list[Tensor]) -> None:
        for tensor in filter(torch_private.has_storage, tensors) if self._emptied else ():
            if (storage := tensor.untyped_storage()) in self._emptied and storage.nbytes():
                self._emptied.remove(storage)
                self._start_blank(tensor, poison=True)

    def _start_blank(self, tensor: Tensor, *, poison: bool = False) -> None:
        if poison and is_float(tensor):
            whole(tensor.untyped_storage(), torch.uint8).fill_(0xFF)
        place, _ = self.places.here(len(self.memory.nodes))
        self.memory.start(tensor)
        nothing = whole(tensor.untyped_storage(), component(tensor.dtype))[:0]
        self.memory.written(nothing, "aten.empty", Origin.COMPUTED, place, ())

    @contextlib.contextmanager
    def _noticing_freed_memory(self) -> Iterator[None]:
        """FSDP frees a weight's memory and allocates it again, without passing the dispatcher."""
        original = UntypedStorage.resize_

        def resize(storage: UntypedStorage, size: int) -> Any:
            if not (size and storage.nbytes()):
                self._emptied.add(storage)
            return original(storage, size)

        inherited = "resize_" not in vars(UntypedStorage)
        UntypedStorage.resize_ = resize  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            if inherited:
                del UntypedStorage.resize_
            else:
                UntypedStorage.resize_ = original  # type: ignore[method-assign]
