"""Aligning two runs by structure: where both run the same op, its operands correspond.

Equal values can be matched only up to a fault. This pairs the values beyond it too.
"""

from collections.abc import Container, Iterable
from typing import NamedTuple

from closecall.align.gaps import exact_distance, least_gap
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE

# A node of the reference and one of the candidate, by index.
NodePair = tuple[int, int]

# These change no exact value. Other dtypes and devices put them in other places.
_COPIES = ("aten._to_copy", "aten.clone", "aten.detach", "aten.alias", "aten.lift_fresh")
# Terms that are not the same quantity seldom agree in their sums as closely as this.
_SAME_TERM = 1e-3
# One pairing is preferred, or refused, where it is this many times nearer or further.
_CLEARLY = 4


class Operands(NamedTuple):
    """What lies one step behind a pair of nodes."""

    pairs: tuple[NodePair, ...] = ()
    # Both nodes are the same op, with as many operands.
    same_op: bool = False
    # One node, or both, only copies its operand.
    copied: bool = False


class Structure:
    def __init__(self, reference: list[Node], candidate: list[Node]) -> None:
        self.nodes = reference, candidate

    def operands(
        self, pair: NodePair, stops: tuple[Container[int], Container[int]] = ((), ())
    ) -> Operands:
        """In the order of the arguments. `stops` are copies that count as values of their own."""
        copies = [
            index not in stops[side] and is_copy(self.nodes[side], index)
            for side, index in enumerate(pair)
        ]
        if any(copies):
            return Operands((self._behind(pair, copies),), copied=True)
        reference, candidate = self.at(pair)
        if (reference.op, len(reference.parents)) == (candidate.op, len(candidate.parents)):
            pairs = tuple(zip(reference.parents, candidate.parents, strict=True))
            return Operands(pairs, same_op=True)
        views = [n.origin is Origin.VIEW and bool(n.parents) for n in (reference, candidate)]
        # A view of all of a value goes first, so that a slice still meets what it stands for.
        whole = [
            view and self.nodes[side][node.parents[0]].fingerprint.numel == node.fingerprint.numel
            for side, (view, node) in enumerate(zip(views, (reference, candidate), strict=True))
        ]
        return Operands((self._behind(pair, whole if any(whole) else views),) if any(views) else ())

    def corresponding(self, pair: NodePair) -> tuple[NodePair, ...]:
        """Like `operands`, but it lets the values say how a sum or a product was ordered."""
        step = self.operands(pair)
        if not step.same_op or len(step.pairs) != 2:
            return step.pairs
        first, second = step.pairs
        crossed = (second[REFERENCE], first[CANDIDATE]), (first[REFERENCE], second[CANDIDATE])
        pairs = crossed if self._misfit(step.pairs, crossed) else step.pairs
        return () if self._regrouped(pair, pairs) else pairs

    def walk(self, starts: Iterable[NodePair]) -> dict[NodePair, tuple[NodePair, ...]]:
        """`starts` and the pairs behind them, each with its operands. Earlier starts prevail."""
        found: dict[NodePair, tuple[NodePair, ...]] = {}
        paired: tuple[set[int], set[int]] = set(), set()
        for start in starts:
            pending = [start]
            while pending:
                if (pair := pending.pop()) in found:
                    continue
                reference, candidate = self.at(pair)
                if pair != start and not any(map(_only_passes_on, (reference, candidate))):
                    resized = reference.fingerprint.numel != candidate.fingerprint.numel
                    # A whole pairs with each of its chunks, but the walk must stay linear.
                    taken = all(index in own for own, index in zip(paired, pair, strict=True))
                    if taken or (resized and reference.op != candidate.op):
                        continue
                    for own, index in zip(paired, pair, strict=True):
                        own.add(index)
                found[pair] = self.corresponding(pair)
                pending += found[pair]
        return found

    def at(self, pair: NodePair) -> tuple[Node, Node]:
        return self.nodes[REFERENCE][pair[REFERENCE]], self.nodes[CANDIDATE][pair[CANDIDATE]]

    def _behind(self, pair: NodePair, moving: list[bool]) -> NodePair:
        reference, candidate = (
            self.nodes[side][index].parents[0] if moving[side] else index
            for side, index in enumerate(pair)
        )
        return reference, candidate

    def _bases(self, pair: NodePair) -> tuple[Node, Node]:
        reference, candidate = (
            nodes[base_of(nodes, index)] for nodes, index in zip(self.nodes, pair, strict=True)
        )
        return reference, candidate

    def _misfit(self, straight: Iterable[NodePair], crossed: Iterable[NodePair]) -> bool:
        """Whether one side's `a + b` is the other's `b + a`."""
        ways = [list(map(self._bases, pairs)) for pairs in (straight, crossed)]
        same_ops = [sum(a.op == b.op for a, b in way) for way in ways]
        if same_ops[0] != same_ops[1]:
            return same_ops[1] > same_ops[0]
        gaps = [sum(least_gap(b.fingerprint, a.fingerprint) for a, b in way) for way in ways]
        return _CLEARLY * gaps[1] < gaps[0]

    def _regrouped(self, pair: NodePair, terms: Iterable[NodePair]) -> bool:
        """A term's fault passes into its sum. Gaps that cancel show another order of adding."""

        def distance(reference: Node, candidate: Node) -> float:
            return exact_distance(candidate, reference, paired=True).size * reference.scale

        if self.at(pair)[CANDIDATE].op not in ("aten.add", "aten.add_"):
            return False
        bases = list(map(self._bases, terms))
        if any(a.fingerprint.numel != b.fingerprint.numel for a, b in (self.at(pair), *bases)):
            return False
        if all(least_gap(b.fingerprint, a.fingerprint) < _SAME_TERM for a, b in bases):
            return False
        return max(distance(*term) for term in bases) > _CLEARLY * distance(*self.at(pair))


def base_of(nodes: list[Node], index: int) -> int:
    """The node that a view shows; any other node itself."""
    while nodes[index].origin is Origin.VIEW and nodes[index].parents:
        index = nodes[index].parents[0]
    return index


def source_of(nodes: list[Node], index: int) -> int:
    """The node behind any views and copies."""
    while is_copy(nodes, index := base_of(nodes, index)):
        index = nodes[index].parents[0]
    return index


def is_copy(nodes: list[Node], index: int) -> bool:
    """A cast between floats and integers is part of the maths, and no copy."""
    node = nodes[index]
    if node.op not in _COPIES or len(node.parents) != 1:
        return False
    return bool(node.roundoff) == bool(nodes[node.parents[0]].roundoff)


def _only_passes_on(node: Node) -> bool:
    return node.origin is Origin.VIEW or node.op in _COPIES
