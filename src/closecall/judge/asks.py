"""The judge runs nothing. It yields an `Ask`, and the driver sends back the `Trace`."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

from closecall.types.trace import RunRequest, Side, Trace

# The reference's, then the candidate's.
Traces = tuple[Trace, Trace]
T = TypeVar("T")


class Ask(NamedTuple):
    side: Side
    request: RunRequest
    # For the progress line, which puts "running" before it.
    purpose: str


Inquiry = Generator[Ask, Trace, T]
