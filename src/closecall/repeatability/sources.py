"""Where two observed runs of one side first differ, and what varies there."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from enum import Enum, auto
from typing import NamedTuple

from closecall.align.values import ancestors
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.location.culprits import culprit_at
from closecall.types.finding import Culprit
from closecall.types.graph import Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.trace import Key, Trace


class Reason(Enum):
    # One op gives other bits on equal inputs.
    KERNEL = auto()
    GENERATOR = auto()
    # A tensor or a number that comes from outside the ops.
    OUTSIDE = auto()
    BRANCH = auto()
    UNWRITTEN = auto()


class Source(NamedTuple):
    reason: Reason
    culprit: Culprit
    cause: str


def first_to_vary(
    first: Trace, second: Trace, results: Collection[Key], *, exact: bool
) -> Source | None:
    """`exact` passes over mere rounding, such as that of a harmless race ahead of a bug."""
    found = _first(first, second, results, _same_exact if exact else _same_real)
    if exact and found and found.reason is Reason.KERNEL:
        # Behind code without a shadow the exact values race too, so only a larger step stands out.
        later = _first(first, second, results, _roughly_same)
        if later and later.reason in (Reason.GENERATOR, Reason.OUTSIDE):
            return later
    return found


def _first(
    first: Trace, second: Trace, results: Collection[Key], same: Callable[[Node, Node], bool]
) -> Source | None:
    upstream = _upstream(first, results)
    for index, (node, again) in enumerate(zip(first.nodes, second.nodes, strict=False)):
        if (node.op, node.place.source) != (again.op, again.place.source):
            cause = (
                f"the program takes another path from run to run: {_step(node)} in one, "
                f"{_step(again)} in another"
            )
            return Source(Reason.BRANCH, _place(node, first), cause)
        if index in upstream and not _allocates(node) and not same(node, again):
            return _source(node, again, first, second)
    return None


def unwritten_memory(plain: Iterable[Trace], observed: Trace) -> Source | None:
    """An observed run fills new memory with NaN, which shows a read even if the bytes repeat."""
    poisoned = [
        key
        for trace in plain
        for key, result in trace.results.items()
        if (seen := observed.results.get(key))
        and seen.real.shape == result.real.shape
        and (seen.real.isnan() & ~result.real.isnan()).any()
    ]
    nodes = observed.nodes
    blank = [index for index in _upstream(observed, poisoned) if _allocates(nodes[index])]
    if not blank:
        return None
    # Scratch memory that was filled in slices is upstream too; what is made of it holds no NaN.
    spreading = {
        parent
        for node in nodes
        if node.fingerprint.extremes and node.origin is not Origin.VIEW
        for parent in node.parents
    }
    index = min(spreading.intersection(blank), default=max(blank))
    return _unwritten(nodes[index], observed)


def _source(node: Node, again: Node, first: Trace, second: Trace) -> Source:
    place = _place(node, first)
    if node.origin is Origin.RANDOM:
        cause = f"{node.op} draws from a generator that seeding does not reach"
        return Source(Reason.GENERATOR, place, cause)
    if node.origin.stored:
        cause = (
            f"{node.name or 'a value that no op of this call made'} varies from run to run: "
            "it is left from an earlier call, or comes from an unseeded generator outside torch"
        )
        return Source(Reason.OUTSIDE, place, cause)
    for (name, then), (_, now) in zip(node.settings, again.settings, strict=False):
        if repr(then) != repr(now) and isinstance(then, int | float):
            cause = (
                f"{node.op} is given {name}={then} in one run and {now} in another: "
                "a Python number from a counter, a clock or an unseeded generator"
            )
            return Source(Reason.OUTSIDE, place, cause)
    for parent in node.parents:
        made = first.nodes[parent]
        if _allocates(made) and made.bits != second.nodes[parent].bits:
            return _unwritten(made, first)
    if node.origin is Origin.UNSHADOWED:
        cause = f"{node.op} has no shadow, and the first values that vary come from it"
    else:
        cause = f"{node.op} gives other bits on equal inputs"
    return Source(Reason.KERNEL, place, cause)


def _unwritten(node: Node, trace: Trace) -> Source:
    cause = f"memory from {node.op} reaches a result without having been written"
    return Source(Reason.UNWRITTEN, _place(node, trace), cause)


def _place(node: Node, trace: Trace) -> Culprit:
    culprit, place = culprit_at(node, trace.nodes), node.place
    if not node.origin.stored:
        return culprit
    # The line that first reads a tensor says more than that it is state.
    phase = culprit.phase if node.name else place.phase
    return dataclasses.replace(culprit, phase=phase, function=place.function, source=place.source)


def _step(node: Node) -> str:
    return f"reading {node.name or 'a tensor'}" if node.origin.stored else node.op


def _upstream(trace: Trace, keys: Collection[Key]) -> set[int]:
    results = (trace.results[key] for key in keys if key in trace.results)
    return ancestors(trace.nodes, [result.node for result in results if result.node is not None])


def _allocates(node: Node) -> bool:
    return node.op.startswith(("aten.empty", "aten.new_empty"))


def _same_real(node: Node, again: Node) -> bool:
    # The hash ignores order, and a shuffle changes nothing else.
    return node.bits == again.bits and _same_exact(node, again)


def _roughly_same(node: Node, again: Node) -> bool:
    return _same_exact(node, again, IMPRECISE * node.roundoff)


def _same_exact(node: Node, again: Node, share: float = EQUAL_IN_FLOAT64) -> bool:
    if (node.shape, node.fingerprint.extremes) != (again.shape, again.fingerprint.extremes):
        return False
    # A value that is zero in theory has only its rounding error for a scale.
    error = max(node.error, again.error)
    terms = error / node.roundoff if node.roundoff and error < math.inf else 0.0
    slack = share * (node.scale + terms)
    return abs(node.ordering - again.ordering) <= slack and abs(node.scale - again.scale) <= slack
