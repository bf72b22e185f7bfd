"""Filling fresh memory with junk, so that a kernel which reads it cannot be right by luck.

A block that was just freed often holds the reference's answer. Torch can fill only what its own
`empty` returns, which leaves out NumPy, C++ extensions and compiled kernels. glibc's debugging
switch `M_PERTURB` (see mallopt(3)) reaches them all. It changes no address and no policy of the
allocator, and a correct program cannot tell that it is on.
"""

import contextlib
import os
from collections.abc import Iterator

from closecall.host.glibc import glibc

_M_PERTURB = -6
# As a float of any width, this byte repeated is huge or NaN.
_POISON = 0x7F
# A comparison inside a side must not switch it off for the outer one.
_poisoning = False


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    global _poisoning
    if _poisoning or not (libc := glibc()):
        yield
        return
    users_own = os.environ.get("MALLOC_PERTURB_", "")
    libc.mallopt(_M_PERTURB, _POISON ^ 0xFF)
    _poisoning = True
    try:
        yield
    finally:
        _poisoning = False
        libc.mallopt(_M_PERTURB, int(users_own) if users_own.isdigit() else 0)
