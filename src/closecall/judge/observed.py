"""One side's runs: the plain one that the user gets, and those with a float64 shadow."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from closecall.judge.asks import Ask, Inquiry
from closecall.types.bits import same_bits
from closecall.types.graph import Node, Origin
from closecall.types.precision import Precision
from closecall.types.roles import ROLES
from closecall.types.trace import Capability, Kind, RunRequest, Shared, Side, Trace, Watch


@dataclass(frozen=True)
class Observed:
    """A side's runs so far, and the request that every further run starts from."""

    # REFERENCE or CANDIDATE.
    side: int
    source: Side
    request: RunRequest
    plain: Trace
    pinned: Trace
    # The same trace as `pinned` unless the shadow had to follow a real decision there.
    exact: Trace
    # The same trace as `pinned` unless the program had to follow an exact decision there.
    unsteered: Trace
    # The reference's products after a fault are not taken over at first. A patched run needs them.
    shared: Shared | None = None
    # `Node.bits` of what the other side's unshadowed code made.
    other_unshadowed: frozenset[int] = frozenset()

    def beside(self, other: "Observed") -> "Observed":
        made = (node.bits for node in other.exact.nodes if node.origin is Origin.UNSHADOWED)
        return dataclasses.replace(self, other_unshadowed=frozenset(made) - {0})

    def ask(self, purpose: str, **changes: Any) -> Ask:
        request = dataclasses.replace(self.request, **changes)
        return Ask(self.source, request, f"the {ROLES[self.side]} ({purpose})")

    def can(self, capability: Capability) -> bool:
        return capability in self.source.capabilities

    @property
    def precision(self) -> Precision:
        return self.pinned.precision

    @cached_property
    def other_runtime(self) -> bool:
        """Whether a runtime other than torch made some of the real values."""
        return any(node.replayed for node in self.pinned.nodes)

    @cached_property
    def quantises(self) -> bool:
        """Whether some op rounds floats to 8-bit levels."""
        nodes = self.pinned.nodes
        levels = (node for node in nodes if node.dtype in ("int8", "uint8"))
        return any(nodes[parent].precision.rounds for node in levels for parent in node.parents)

    @property
    def replayed(self) -> bool:
        """Whether the real values come from other code than the shadow followed."""
        return self.other_runtime or self.pinned.compiled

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
    def unshadowed(self) -> list[bool]:
        """For each node of the exact run: whether code without a shadow lies upstream."""
        marks: list[bool] = []
        for node in self.exact.nodes:
            if node.origin is not Origin.UNSHADOWED:
                marks.append(any(marks[parent] for parent in node.parents))
            else:
                # Where both sides got the same bits, both shadows start again from the same values.
                earlier = node.overwrites is not None and marks[node.overwrites]
                marks.append(node.bits not in self.other_unshadowed or earlier)
        return marks

    @property
    def error_run(self) -> Trace:
        """The run whose shadow shows pure rounding. A number read into Python carries some."""
        return self.exact if self.pinned.reads and not self.pinned.flips else self.pinned


Sides = tuple[Observed, Observed]


def side_by_side(reference: Observed, candidate: Observed) -> Sides:
    return reference.beside(candidate), candidate.beside(reference)


def observe(
    side: int, source: Side, request: RunRequest, plain: Trace, shared: Shared | None = None
) -> Inquiry[Observed]:
    """One shadow run, and more only if rounding has flipped a decision in it."""

    def run(purpose: str, **changes: Any) -> Inquiry[Trace]:
        changed = dataclasses.replace(request, **changes)
        trace = yield Ask(source, changed, f"the {ROLES[side]} ({purpose})")
        _share_equal_results(trace, plain)
        return trace

    pinned = unsteered = yield from run(
        "float64 shadow", watch=Watch.PINNED, follow=True, shared=shared
    )
    if pinned.followed:
        # Its gradients are not quite the program's. A run with no shadow shows cheaply whether
        # the program that was observed is the one that the user gets.
        if same_outputs := _unequal_kinds(pinned, plain) <= {Kind.GRADIENT}:
            unsteered = yield from run("near-ties as they fall", dispatched=True)
        if not pinned.compiled and (not same_outputs or _unequal_kinds(unsteered, plain)):
            pinned = unsteered = yield from run("float64 shadow", watch=Watch.PINNED)
    exact = pinned
    if pinned.flips > pinned.followed or pinned.reads:
        exact = yield from run("exact decisions", watch=Watch.EXACT)
    return Observed(side, source, request, plain, pinned, exact, unsteered, shared)


def with_exact_run(runs: Observed, purpose: str, **changes: Any) -> Inquiry[Observed]:
    """The exact run again, under a changed request. The rounding errors stay as measured."""
    exact = yield runs.ask(purpose, watch=Watch.EXACT, **changes)
    request = dataclasses.replace(runs.request, **changes)
    return dataclasses.replace(runs, request=request, exact=exact)


def _share_equal_results(trace: Trace, plain: Trace) -> None:
    """One copy of each is enough, and later checks of their bits then cost nothing."""
    for key, result in trace.results.items():
        if key in plain.results and same_bits(result.real, real := plain.results[key].real):
            trace.results[key] = dataclasses.replace(result, real=real)


def _unequal_kinds(trace: Trace, plain: Trace) -> set[Kind]:
    return {
        key.kind
        for key, result in trace.results.items()
        if key not in plain.results or result.real is not plain.results[key].real
    }
