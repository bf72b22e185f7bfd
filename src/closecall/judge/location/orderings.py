"""The right values in a wrong order. Their sums match, so the fault shows only at a later op."""

import itertools

from closecall.align.structure import NodePair, is_copy
from closecall.align.values import Matching
from closecall.judge.location.op_words import op_name
from closecall.judge.location.suspects import Suspects, only_moves
from closecall.types.graph import Node, Origin

# Another order changes the weighted sum by about the values' own size.
_SAME_ORDER = 1e-6
# Enough for a reshape, a transpose and the copy that they need.
_MOVES_SHOWN = 4


def misordered_operand(matching: Matching, match: int, index: int) -> int | None:
    """With the same op, settings and values, only the order of an operand is left to differ.

    Returns the candidate's first move that gives an order which the reference never has.
    """
    nodes, others = matching.own.nodes, matching.other.nodes
    node, other = nodes[index], others[match]
    if len(node.parents) != len(other.parents):
        return None
    operands = list(zip(node.parents, other.parents, strict=True))
    if node.shape != other.shape or not all(matching.exactly_equal(*pair) for pair in operands):
        return None
    for own, expected in operands:
        chain, orders = (
            _moves_behind(nodes, own),
            [others[i] for i in _moves_behind(others, expected)],
        )
        if not _arranged_alike(nodes[own], orders[0]):
            unknown = [
                i for i in chain[:-1] if not any(_arranged_alike(nodes[i], n) for n in orders)
            ]
            # A part of the operand has no order in common with the whole.
            size = nodes[own].fingerprint.numel
            unknown = [i for i in unknown if nodes[i].fingerprint.numel == size] or unknown
            if unknown:
                return unknown[-1]
    return None


def first_misordered(matching: Matching, reader: NodePair) -> NodePair:
    """An activation passes a wrong order on with the right sums. This finds the first to do so."""
    nodes, others = matching.own.nodes, matching.other.nodes
    for expected, own in zip(others[reader[0]].parents, nodes[reader[1]].parents, strict=False):
        made = _moves_behind(others, expected)[-1], _moves_behind(nodes, own)[-1]
        other, node = others[made[0]], nodes[made[1]]
        alike = (node.op, node.shape, node.strides) == (other.op, other.shape, other.strides)
        if alike and not _same_order(node, other) and misordered_operand(matching, *made):
            return first_misordered(matching, made)
    return reader


def misordered_input(candidate: Suspects) -> NodePair | None:
    """A value that the suspects start from, and that the reference has only in another order."""
    nodes, matching = candidate.nodes, candidate.matching
    starts = {parent for index in candidate.all for parent in nodes[index].parents}
    moves = {i for start in starts for i in _moves_behind(nodes, start) if i not in candidate}
    for index in sorted(moves):
        node = nodes[index]
        if node.origin is not Origin.MOVED or is_copy(nodes, index) or not node.live:
            continue
        equal = [(other, matching.other.nodes[other]) for other in matching.equal_to(index)]
        laid_out = [i for i, n in equal if (n.shape, n.strides) == (node.shape, node.strides)]
        # Orders are those in memory, so a transposed view of a square may equal a transposed copy.
        viewed = any(n.shape == node.shape and n.strides != node.strides for _, n in equal)
        if laid_out and not viewed and not any(_same_order(node, other) for _, other in equal):
            return min(laid_out), index
    return None


def other_part(reference: Suspects, candidate: Suspects) -> NodePair | None:
    """Unequal parts of one right value, on which both sides then run the same op."""
    if reference.first is None or candidate.first is None:
        return None
    other, node = reference.nodes[reference.first], candidate.nodes[candidate.first]
    if (op_name(node.op), node.shape) != (op_name(other.op), other.shape):
        return None
    for expected, own in itertools.product(other.parents, node.parents):
        parts = reference.nodes[expected], candidate.nodes[own]
        if (
            expected in reference
            and own in candidate
            and all(only_moves(part) and part.parents for part in parts)
            and parts[0].shape == parts[1].shape
            and candidate.matching.same_value(parts[1].parents[0], parts[0].parents[0])
            and parts[1].fingerprint.numel < candidate.nodes[parts[1].parents[0]].fingerprint.numel
        ):
            return expected, own
    return None


def moves_to(matching: Matching, pair: NodePair) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each side, the ops that arranged its value, back to the last slice or computation."""

    def chain(nodes: list[Node], index: int) -> tuple[int, ...]:
        moves = _moves_behind(nodes, index)[:-1]
        return tuple(i for i in reversed(moves) if nodes[i].place[:3] == nodes[index].place[:3])

    return chain(matching.other.nodes, pair[0]), chain(matching.own.nodes, pair[1])


def moves_into(
    matching: Matching, match: int, index: int, mover: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """For each side, the op that both run, and the moves that made its misordered operand."""
    nodes, others = matching.own.nodes, matching.other.nodes
    for own, expected in zip(nodes[index].parents, others[match].parents, strict=False):
        if mover in (chain := _moves_behind(nodes, own)):
            expected_chain = _moves_behind(others, expected)[:-1][:_MOVES_SHOWN]
            return (*reversed(expected_chain), match), (
                *reversed(chain[: chain.index(mover) + 1]),
                index,
            )
    return (match,), (index,)


def _moves_behind(nodes: list[Node], index: int) -> list[int]:
    chain = [index]
    while only_moves(nodes[chain[-1]]) and nodes[chain[-1]].parents:
        chain.append(nodes[chain[-1]].parents[0])
    return chain


def _same_order(own: Node, other: Node) -> bool:
    return abs(own.ordering - other.ordering) <= _SAME_ORDER * own.scale


def _arranged_alike(own: Node, other: Node) -> bool:
    return _same_order(own, other) and (own.shape, own.strides) == (other.shape, other.strides)
