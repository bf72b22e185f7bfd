"""The one loop between a judge, which asks for runs, and the sides, which make them."""

from typing import TypeVar

from closecall.host.progress import Progress
from closecall.judge.asks import Inquiry
from closecall.types.errors import SideError

T = TypeVar("T")


def drive(inquiry: Inquiry[T]) -> T:
    with Progress() as progress:
        try:
            ask = next(inquiry)
            while True:
                progress.say(f"running {ask.purpose}")
                try:
                    trace = ask.side.run(ask.request)
                except SideError as error:
                    # The judge knows which runs it can do without.
                    ask = inquiry.throw(error)
                else:
                    progress.say("judging")
                    ask = inquiry.send(trace)
                    # The next run needs the memory, unless the judge has kept this one.
                    del trace
        except StopIteration as finished:
            result: T = finished.value
            return result
