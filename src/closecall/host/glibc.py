"""The C library's allocator, where it is glibc's."""

import ctypes
import functools
import platform


@functools.cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
