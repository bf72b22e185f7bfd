"""The loop between a judge, which asks for runs, and the sides, which make them."""

from collections.abc import Mapping
from typing import TypeVar

from closecall.host.heap import HeapRoom
from closecall.host.progress import Progress
from closecall.judge.asks import Inquiry
from closecall.types.errors import SideError
from closecall.types.trace import Side

T = TypeVar("T")


def drive(inquiry: Inquiry[T], sides: Mapping[str, Side]) -> T:
    """`Ask.side` counts through `sides` in order."""
    listed = list(sides.items())
    with Progress() as progress, HeapRoom() as room:
        try:
            ask = next(inquiry)
            while True:
                role, side = listed[ask.side]
                progress.say(f"running the {role} ({ask.purpose})")
                room.make_if_needed()
                try:
                    trace = side.run(ask.request)
                except SideError as error:
                    # The judge knows which runs it can do without.
                    ask = inquiry.throw(error)
                else:
                    progress.say("judging")
                    ask = inquiry.send(trace)
        except StopIteration as finished:
            result: T = finished.value
            return result
