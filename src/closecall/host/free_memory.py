"""Refusing work that would not fit. Linux grants any allocation, and then kills without a word."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from closecall.host.glibc import glibc
from closecall.types.errors import Error

# Left for the interpreter, for kernels' workspaces, and for what is asked for between two looks.
_RESERVE = 2**28
# To look costs a fraction of a millisecond, so it is done once for this many bytes.
_BETWEEN_LOOKS = 2**25
# glibc keeps the small blocks that are freed, and cannot make a large one of them. From this size
# up, to hand them back first saves more than it costs to fault them in again.
_WORTH_TRIMMING = 2**28
_CGROUPS, _MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For each version of cgroups: its folder, the limit, and the line of memory.stat with the memory
# that cannot be reclaimed.
_CONTROLLERS = {
    "": ("", "memory.max", "anon"),
    "memory": ("memory", "memory.limit_in_bytes", "total_rss"),
}
_ADVICE = "Try smaller inputs, backward=False, or select= for a part of the result."
_asked = 0


def free_bytes() -> float:
    """Of main memory. Other systems than Linux swap, or refuse an allocation cleanly."""
    if sys.platform != "linux":
        return float("inf")
    machine: int = psutil.virtual_memory().available + psutil.swap_memory().free
    return max(min([machine, *_left_in_cgroups()]) - _RESERVE, 0)


def require(size: int, what: str = "The next step of the comparison") -> None:
    """Call this before `size` bytes are allocated."""
    global _asked
    _asked += size
    if _asked < _BETWEEN_LOOKS:
        return
    _asked = 0
    free = free_bytes()
    if size >= min(free, _WORTH_TRIMMING) and (libc := glibc()):
        libc.malloc_trim(0)
        free = free_bytes()
    if size > free:
        raise Error(
            f"{what} needs at least {size / 1e9:.2f} GB of memory, "
            f"and {free / 1e9:.2f} GB is free. {_ADVICE}"
        )


def _left_in_cgroups() -> Iterator[int]:
    """A container or a cluster's job has a limit of its own, and so may each group around it."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller not in _CONTROLLERS:
            continue
        root, limit_file, used_name = _CONTROLLERS[controller]
        own = Path(name.lstrip("/"))
        for group in (_CGROUPS / root / path for path in (own, *own.parents)):
            try:
                limit = int((group / limit_file).read_text())
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield limit - int(used[used_name])
            except (OSError, ValueError, KeyError):
                # It has no limit, or is not visible from inside a container.
                continue
