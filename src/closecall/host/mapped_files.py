"""Weights that stay in the files they were mapped from, and are read anew as each op needs them."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

import psutil
from torch import Tensor, UntypedStorage

# What may be resident of all the files together: a few blocks of a large model.
_RESIDENT = 2**30
# No more than a few hundred megabytes can be read in this time.
_SECONDS = 0.02

_FIXED = weakref.WeakSet[UntypedStorage]()


def is_fixed(tensor: Tensor) -> bool:
    """Whether nothing writes to it, so that it needs no copy to be put back from."""
    return tensor.untyped_storage() in _FIXED


@contextlib.contextmanager
def left_in_files(weights: Iterable[Tensor]) -> Iterator[None]:
    """For weights that closecall has loaded itself, and that only a library's own code reads.

    Linux would take their pages back once memory is full. This gives them back before.
    """
    storages = {weight.untyped_storage() for weight in weights}
    _FIXED.update(storages)
    large = sum(storage.nbytes() for storage in storages) >= _RESIDENT and sys.platform == "linux"
    done = threading.Event()
    spans = _unchanged_mappings([storage.data_ptr() for storage in storages]) if large else []
    thread = _repeating(done, partial(_release_when_full, spans))
    if spans:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if spans:
            thread.join()
        _FIXED.difference_update(storages)


def mapped(file: IO[bytes]) -> mmap.mmap:
    """A file of closecall's own, whose pages are given back for as long as it is mapped."""
    mapping = mmap.mmap(file.fileno(), 0)
    done, alive = threading.Event(), weakref.ref(mapping)
    weakref.finalize(mapping, done.set)

    def release() -> None:
        if (held := alive()) is not None:
            held.madvise(mmap.MADV_DONTNEED)

    if sys.platform == "linux":
        _repeating(done, release).start()
    return mapping


def _unchanged_mappings(addresses: list[int]) -> list[range]:
    """A page that was written to while loading holds the only copy of its values."""
    spans = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        span = range(*(int(end, 16) for end in mapping.addr.split("-")))
        is_file = mapping.path.startswith("/") and not (mapping.anonymous or mapping.swap)
        if is_file and any(address in span for address in addresses):
            spans.append(span)
    return spans


def _repeating(done: threading.Event, release: Callable[[], None]) -> threading.Thread:
    def watch() -> None:
        while not done.wait(_SECONDS):
            release()

    return threading.Thread(target=watch, daemon=True)


def _release_when_full(spans: list[range]) -> None:
    """Not sooner, because an op and its shadow read one weight several times."""
    if psutil.Process().memory_info().shared <= _RESIDENT:
        return
    # The loader owns the mappings, so there is no `mmap` object to call `madvise` on.
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for span in spans:
        madvise(span.start, len(span), mmap.MADV_DONTNEED)
