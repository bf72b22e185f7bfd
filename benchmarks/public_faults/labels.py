"""What is known of each fault before closecall sees it."""

from collections.abc import Callable
from typing import NamedTuple


class Fault(NamedTuple):
    # Returns the arguments of `closecall.compare`.
    build: Callable[[], dict]
    source: str
    # A right culprit names at least one of these, as a module, op, tensor or function.
    where: tuple[str, ...]
    fix: str
    verdict: str


FAULTS: list[Fault] = []


def fault(source, where, fix, verdict="different"):
    def register(build):
        FAULTS.append(Fault(build, f"https://github.com/{source}", tuple(where), fix, verdict))
        return build

    return register


def sides(reference, candidate, *args, **options):
    return {"reference": reference, "candidate": candidate, "args": args, **options}
