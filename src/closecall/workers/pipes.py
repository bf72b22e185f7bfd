"""Whole messages over a pipe. Both ends use this; only the caller sets a deadline."""

import os
import select
import struct
import time
from collections.abc import Sequence

_LENGTH = struct.Struct("<Q")


def send(pipe: int, parts: Sequence[bytes | memoryview], deadline: float | None = None) -> None:
    lengths = b"".join(map(_LENGTH.pack, (len(parts), *map(len, parts))))
    for part in (lengths, *parts):
        left = memoryview(part)
        while left:
            _wait(pipe, select.POLLOUT, deadline)
            left = left[os.write(pipe, left) :]


def receive(pipe: int, deadline: float | None = None) -> list[bytearray]:
    """Raises `EOFError` once the other end has closed."""
    (count,) = _LENGTH.unpack(_read(pipe, _LENGTH.size, deadline))
    lengths = _LENGTH.iter_unpack(_read(pipe, count * _LENGTH.size, deadline))
    return [_read(pipe, length, deadline) for (length,) in lengths]


def _read(pipe: int, length: int, deadline: float | None) -> bytearray:
    message = bytearray(length)
    left = memoryview(message)
    while left:
        _wait(pipe, select.POLLIN, deadline)
        if not (count := os.readv(pipe, [left])):
            raise EOFError
        left = left[count:]
    return message


def _wait(pipe: int, event: int, deadline: float | None) -> None:
    poller = select.poll()
    poller.register(pipe, event)
    # In steps of a second, because poll() overflows on a long wait.
    while not poller.poll(1000):
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError
