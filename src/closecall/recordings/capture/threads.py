"""Noticing float arithmetic on threads that a recorded block starts, where no shadow runs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import UntypedStorage

from closecall.shadow import families, private
from closecall.shadow.call import Call, tensors_in
from closecall.types.precision import is_float

Storages = weakref.WeakSet[UntypedStorage]


class _Marking(private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, computed: Storages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._computed = computed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = func(*args, **(kwargs or {}))
        if isinstance(func, private.Op) and not (call := Call(func, args, kwargs or {})).plan.view:
            operands = [t for t in call.operands() if is_float(t) and private.has_storage(t)]
            if call.plan.family in families.MOVES:
                operands = [t for t in operands if t.untyped_storage() in self._computed]
            for tensor in filter(private.has_storage, tensors_in(returned) if operands else ()):
                self._computed.add(tensor.untyped_storage())
        return returned


@contextlib.contextmanager
def marking_other_threads(computed: Storages) -> Iterator[None]:
    """Adds to `computed` what threads compute that are started, or given a task, in this block."""
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit
    submitting = threading.local()

    def marked(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _Marking(computed):
            return work(*args, **kwargs)

    def marked_start(thread: threading.Thread) -> None:
        # A pool's thread outlives the block, so only its tasks are marked.
        if not getattr(submitting, "now", False):
            vars(thread)["run"] = functools.partial(marked, thread.run)
        start(thread)

    def marked_submit(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        submitting.now = True
        try:
            return submit(pool, marked, work, *args, **kwargs)
        finally:
            submitting.now = False

    threading.Thread.start = marked_start  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = marked_submit  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]
        ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]
