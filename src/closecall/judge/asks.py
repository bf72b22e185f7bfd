"""How the judge gets runs without running anything: it yields an `Ask` and is sent the `Trace`."""

import dataclasses
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from closecall.types.bits import same_bits
from closecall.types.graph import Node, Origin
from closecall.types.trace import Kind, RunRequest, Trace, Watch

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
    # The same trace as `pinned` unless the shadow had to follow a decision there.
    exact: Trace
    # The same trace as `pinned` unless the program had to follow one.
    unsteered: Trace
    # `Node.bits` of what the other side's unshadowed code made.
    their_opaque: frozenset[int] = frozenset()

    def beside(self, other: "Observed") -> "Observed":
        made = (node.bits for node in other.exact.nodes if node.origin is Origin.UNSHADOWED)
        return dataclasses.replace(self, their_opaque=frozenset(made) - {0})

    def ask(self, purpose: str, **changes: Any) -> Ask:
        return Ask(self.side, dataclasses.replace(self.request, **changes), purpose)

    @property
    def decides(self) -> bool:
        return self.pinned.decides

    @cached_property
    def foreign(self) -> bool:
        """Whether another runtime made some of the real values."""
        return any(node.replayed for node in self.pinned.nodes)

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
            if node.origin is not Origin.UNSHADOWED:
                marks.append(any(marks[parent] for parent in node.parents))
            else:
                # Where both sides got the same bits, both shadows start again from the same values.
                earlier = node.overwrites is not None and marks[node.overwrites]
                marks.append(node.bits not in self.their_opaque or earlier)
        return marks


def observe(side: int, request: RunRequest, plain: Trace) -> Inquiry[Observed]:
    def run(purpose: str, **changes: Any) -> Inquiry[Trace]:
        trace = yield Ask(side, dataclasses.replace(request, **changes), purpose)
        _share_equal_results(trace, plain)
        return trace

    pinned = unsteered = yield from run("float64 shadow", watch=Watch.PINNED, follow=True)
    if pinned.followed:
        # Its gradients are not quite the program's. A run with no shadow shows cheaply whether
        # the program that was observed is the one that the user gets.
        if same_outputs := _unlike(pinned, plain) <= {Kind.GRADIENT}:
            unsteered = yield from run("near-ties as they fall", dispatched=True)
        if not pinned.uncompiled and (not same_outputs or _unlike(unsteered, plain)):
            pinned = unsteered = yield from run("float64 shadow", watch=Watch.PINNED)
    exact = pinned
    if pinned.flips > pinned.followed or pinned.reads:
        exact = yield from run("exact decisions", watch=Watch.EXACT)
    return Observed(side, request, plain, pinned, exact, unsteered)


def _share_equal_results(trace: Trace, plain: Trace) -> None:
    """One copy of each is enough, and later checks of their bits then cost nothing."""
    for key, result in trace.results.items():
        if key in plain.results and same_bits(result.real, real := plain.results[key].real):
            trace.results[key] = dataclasses.replace(result, real=real)


def _unlike(trace: Trace, plain: Trace) -> set[Kind]:
    return {
        key.kind
        for key, result in trace.results.items()
        if key not in plain.results or result.real is not plain.results[key].real
    }


def again(runs: Observed, purpose: str, **changes: Any) -> Inquiry[Observed]:
    """The side's exact run under a changed request. Its rounding errors stay as measured."""
    request = dataclasses.replace(runs.request, **changes)
    exact = yield Ask(runs.side, dataclasses.replace(request, watch=Watch.EXACT), purpose)
    return dataclasses.replace(runs, request=request, exact=exact)
