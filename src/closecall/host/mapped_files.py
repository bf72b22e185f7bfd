"""Weights that stay in the files they were mapped from, and are read anew as each op needs them."""

import contextlib
import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator

import psutil
from torch import Tensor, UntypedStorage

# Smaller models are left in memory, where a second pass over them costs nothing.
_LARGE = 2**32
# What may be resident of all the files together: a few blocks of a large model.
_RESIDENT = 2**31
# No more than a gigabyte can be read in this time.
_SECONDS = 0.05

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
    large = sum(storage.nbytes() for storage in storages) >= _LARGE and sys.platform == "linux"
    done = threading.Event()
    spans = _unchanged_mappings([storage.data_ptr() for storage in storages]) if large else []
    thread = threading.Thread(target=_release_until, args=(done, spans), daemon=True)
    if spans:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if spans:
            thread.join()
        _FIXED.difference_update(storages)


def _unchanged_mappings(addresses: list[int]) -> list[range]:
    """A page that was written to while loading holds the only copy of its values."""
    spans = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        span = range(*(int(end, 16) for end in mapping.addr.split("-")))
        is_file = mapping.path.startswith("/") and not (mapping.anonymous or mapping.swap)
        if is_file and any(address in span for address in addresses):
            spans.append(span)
    return spans


def _release_until(done: threading.Event, spans: list[range]) -> None:
    # The loader owns the mappings, so there is no `mmap` object to call `madvise` on.
    madvise, process = ctypes.CDLL(None).madvise, psutil.Process()
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    while not done.wait(_SECONDS):
        if process.memory_info().shared > _RESIDENT:
            for span in spans:
                madvise(span.start, len(span), mmap.MADV_DONTNEED)
