"""How the judge gets runs without running anything: it yields an `Ask` and is sent the `Trace`."""

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from closecall.model.graph import Node, Origin
from closecall.model.trace import RunRequest, Trace, Watch

REFERENCE, CANDIDATE = 0, 1
ROLES = ("reference", "candidate")

# The reference's, then the candidate's.
Traces = tuple[Trace, Trace]
T = TypeVar("T")


class Ask(NamedTuple):
    side: int
    request: RunRequest
    # For the progress line.
    purpose: str


Inquiry = Generator[Ask, Trace, T]


@dataclass(frozen=True)
class Observed:
    """A side's runs so far, and the request that every further run starts from."""

    side: int
    request: RunRequest
    plain: Trace
    pinned: Trace
    # The same trace as `pinned` where no decision flipped.
    exact: Trace
    # `Node.bits` of what the other side's unshadowed code made.
    their_opaque: frozenset[int] = frozenset()

    def beside(self, other: "Observed") -> "Observed":
        made = (node.bits for node in other.exact.nodes if node.origin is Origin.OPAQUE)
        return dataclasses.replace(self, their_opaque=frozenset(made) - {0})

    def ask(self, purpose: str, **changes: Any) -> Ask:
        return Ask(self.side, dataclasses.replace(self.request, **changes), purpose)

    @property
    def decides(self) -> bool:
        return self.pinned.decides

    @cached_property
    def foreign(self) -> bool:
        """Whether another runtime made some of the real values."""
        return any(node.sealed for node in self.pinned.nodes)

    @property
    def sealed(self) -> bool:
        """Whether the real values come from other code than the shadow followed."""
        return self.foreign or self.pinned.uncompiled

    @cached_property
    def aligned(self) -> bool:
        """Whether both observed runs took the same ops, so that their nodes line up."""
        return [node.op for node in self.pinned.nodes] == [node.op for node in self.exact.nodes]

    @cached_property
    def nodes(self) -> list[Node]:
        """Exact values, with errors that leave flipped decisions out where that is possible."""
        if self.pinned is self.exact or not self.aligned:
            return self.exact.nodes
        return [
            dataclasses.replace(exact, error=pinned.error, bits=pinned.bits, flips=pinned.flips)
            for pinned, exact in zip(self.pinned.nodes, self.exact.nodes, strict=True)
        ]

    @cached_property
    def tainted(self) -> list[bool]:
        """For each node of the exact run: whether code without a shadow lies upstream."""
        marks: list[bool] = []
        for node in self.exact.nodes:
            if node.origin is not Origin.OPAQUE:
                marks.append(any(marks[parent] for parent in node.parents))
            else:
                # Where both sides got the same bits, both shadows start again from the same values.
                earlier = node.overwrites is not None and marks[node.overwrites]
                marks.append(node.bits not in self.their_opaque or earlier)
        return marks


def observe(side: int, request: RunRequest, plain: Trace) -> Inquiry[Observed]:
    pinned = yield Ask(side, dataclasses.replace(request, watch=Watch.PINNED), "float64 shadow")
    exact = pinned
    if pinned.flips or pinned.reads:
        exact = yield Ask(side, dataclasses.replace(request, watch=Watch.EXACT), "exact decisions")
    return Observed(side, request, plain, pinned, exact)


def again(runs: Observed, purpose: str, **changes: Any) -> Inquiry[Observed]:
    """The side's exact run under a changed request. Its rounding errors stay as measured."""
    request = dataclasses.replace(runs.request, **changes)
    exact = yield Ask(runs.side, dataclasses.replace(request, watch=Watch.EXACT), purpose)
    return dataclasses.replace(runs, request=request, exact=exact)
