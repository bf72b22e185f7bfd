"""Room in the C heap for a large study.

glibc maps each large tensor afresh and unmaps it after use. Faulting those pages in again and again
takes a third of a shadow run. A free stretch of the heap is used first, and keeps its pages.
No setting of the allocator is changed.
"""

import ctypes
import functools
import os
import platform
import sys
import threading
from pathlib import Path
from types import TracebackType

# glibc takes a block from the heap once it has seen one of its size freed, up to 32 MiB.
_BLOCK = 30 * 2**20
# Below about 100 MB of fresh pages, faults cost too little to matter.
_MANY_FAULTS = 25_000
# Address space only: a page takes memory when it is first written to.
_SHARE_OF_MEMORY = 0.5
_MOST_BLOCKS = 1024


@functools.cache
def glibc() -> ctypes.CDLL | None:
    if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
        return None
    library = ctypes.CDLL(None)
    library.malloc.restype = library.sbrk.restype = ctypes.c_void_p
    library.malloc.argtypes = library.malloc_trim.argtypes = [ctypes.c_size_t]
    library.sbrk.argtypes, library.free.argtypes = [ctypes.c_ssize_t], [ctypes.c_void_p]
    return library


def _faults() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _address_space_is_free() -> bool:
    """Not under a limit, which it would use up, nor with an allocator that the user has tuned."""
    import resource

    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    try:
        counted = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
    return limits == {resource.RLIM_INFINITY} and not (tuned or counted)


class HeapRoom:
    """Gives the memory back to the system when the block ends."""

    def __enter__(self) -> "HeapRoom":
        # Other threads allocate from heaps of their own.
        self._libc = glibc() if threading.current_thread() is threading.main_thread() else None
        self._faults_before = _faults() if self._libc else 0
        self._blocks: list[int] = []
        return self

    def make_if_needed(self) -> None:
        libc = self._libc
        if not libc or self._blocks or _faults() - self._faults_before < _MANY_FAULTS:
            return
        if not _address_space_is_free():
            return
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        refusals = 0
        for _ in range(min(int(memory * _SHARE_OF_MEMORY) // _BLOCK, _MOST_BLOCKS)):
            if (block := libc.malloc(_BLOCK)) and block < libc.sbrk(0):
                self._blocks.append(block)
                continue
            libc.free(block)
            # The second time, the allocator is not glibc's, or the heap cannot grow.
            if (refusals := refusals + 1) > 1:
                break
        # The last block keeps the heap from shrinking.
        while len(self._blocks) > 1:
            libc.free(self._blocks.pop(0))

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._libc and self._blocks:
            while self._blocks:
                self._libc.free(self._blocks.pop())
            self._libc.malloc_trim(0)
