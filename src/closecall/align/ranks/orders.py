"""Right shards in a wrong order. Sums cannot see that, so it shows only at a later op."""

from closecall.align.values import Matching
from closecall.types.graph import Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64


def wrong_join(matching: Matching, blamed: int) -> int | None:
    """Follow an operand of `blamed` back to where a collective's parts were put together."""
    nodes = matching.own.nodes
    for index in nodes[blamed].parents:
        layouts = {(other.shape, other.strides) for other in _rearranged(matching, index)}
        if (nodes[index].shape, nodes[index].strides) not in layouts:
            continue
        while earlier := [p for p in nodes[index].parents if _rearranged(matching, p)]:
            index = earlier[0]
        if _follows_a_collective(nodes, index):
            return index
    return None


def _rearranged(matching: Matching, index: int) -> list[Node]:
    """The other side's nodes with these values, unless one of them has them in this order."""
    node = matching.own.nodes[index]
    equal = [
        other
        for at, other in enumerate(matching.other.nodes)
        if other.fingerprint.numel == node.fingerprint.numel and matching.exactly_equal(index, at)
    ]
    in_order = any(
        abs(other.ordering - node.ordering) <= EQUAL_IN_FLOAT64 * node.scale for other in equal
    )
    return [] if in_order else equal


def _follows_a_collective(nodes: list[Node], index: int) -> bool:
    node = nodes[index]
    while not node.op.startswith("c10d."):
        if node.origin not in (Origin.VIEW, Origin.MOVED) or not node.parents:
            return False
        node = nodes[node.parents[0]]
    return True
