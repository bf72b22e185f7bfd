"""Partial sums. Of a value's measurements, only the linear ones add up over its terms."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

from closecall.types.graph import Node
from closecall.types.precision import EQUAL_IN_FLOAT64

# A total this many tolerances from zero is not one that is zero in theory, which proves nothing.
_TELLING = 1e4
_ADDS_A_BIAS = ("aten.addmm", "aten.add", "aten.add_", "aten.convolution")


class Term(NamedTuple):
    # The other side's value that the ranks' values add or average up to.
    whole: Node
    # What their sum must be divided by.
    divisor: int = 1
    # Its bias, if that is in every term and so too often in the sum.
    repeated: Node | None = None


class _Entry(NamedTuple):
    total: float
    whole: Node


class Terms:
    def __init__(self, other: list[Node]) -> None:
        self._shelves: dict[int, list[_Entry]] = {}
        self._biased: dict[int, list[tuple[Node, Node]]] = {}
        for node in (node for node in other if node.roundoff and not node.origin.stored):
            shelf = self._shelves.setdefault(node.fingerprint.numel, [])
            shelf.append(_Entry(node.fingerprint.total, node))
            for bias in _biases(node, other):
                # A fused op has no value of its own for the product without the bias.
                shelf.append(_Entry(node.fingerprint.total - _share(bias, node), node))
                self._biased.setdefault(node.fingerprint.numel, []).append((node, bias))
        for shelf in self._shelves.values():
            shelf.sort(key=_total)

    def find(self, parts: list[Node]) -> Term | None:
        """`parts` are the ranks' values of one step. They may be shards as well as terms."""
        first, count = parts[0], len(parts)
        total = sum(part.fingerprint.total for part in parts)
        slack = EQUAL_IN_FLOAT64 * sum(
            abs(p.fingerprint.total) + p.fingerprint.energy**0.5 for p in parts
        )
        telling = abs(total) > _TELLING * slack
        for terms in (n for n in range(count, 1, -1) if count % n == 0):
            shelf = self._shelves.get(sum(p.fingerprint.numel for p in parts) // terms, [])
            for divisor in (n for n in range(1, count + 1) if count % n == 0):
                start = bisect.bisect_left(shelf, total / divisor - slack, key=_total)
                stop = bisect.bisect_right(shelf, total / divisor + slack, key=_total)
                for entry in shelf[start:stop]:
                    if telling or _ordered_alike(parts, entry.whole, divisor, slack):
                        return Term(entry.whole, divisor)
        for whole, bias in self._biased.get(first.fingerprint.numel, ()) if telling else ():
            if abs(total - whole.fingerprint.total - (count - 1) * _share(bias, whole)) <= slack:
                return Term(whole, repeated=bias)
        return None


def _total(entry: _Entry) -> float:
    return entry.total


def _biases(node: Node, nodes: list[Node]) -> Iterator[Node]:
    for parent in (nodes[index] for index in node.parents) if node.op in _ADDS_A_BIAS else ():
        if parent.live and not parent.from_input and len(parent.shape) == 1 and parent.shape[0]:
            yield parent


def _share(bias: Node, whole: Node) -> float:
    return bias.fingerprint.total * whole.fingerprint.numel / bias.fingerprint.numel


def _ordered_alike(parts: list[Node], whole: Node, divisor: int, slack: float) -> bool:
    ordering = sum(part.ordering for part in parts) / divisor
    return abs(ordering - whole.ordering) <= slack < abs(ordering) / _TELLING
