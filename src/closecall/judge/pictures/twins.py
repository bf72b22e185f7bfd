"""Pairing values by the shape of the two programs, whatever their numbers."""

from collections.abc import Iterable

from closecall.judge.pictures.gaps import exact_gap, least_gap
from closecall.types.graph import Node, Origin

# Terms that are not the same quantity seldom agree in their sums as closely as this.
_SUSPICIOUS = 1e-3
# One pairing is preferred, or refused, where it is this many times nearer or further.
_CLEARLY = 4


def find_twins(
    ours: list[Node], theirs: list[Node], results: Iterable[tuple[int, int]]
) -> dict[int, int]:
    """From the results backwards: where both sides run the same op, its operands correspond."""
    twins: dict[int, int] = {}
    pending = [(_base(ours, mine), _base(theirs, its)) for mine, its in results]
    while pending:
        mine, its = pending.pop()
        node, other = ours[mine], theirs[its]
        if mine in twins or node.fingerprint.numel != other.fingerprint.numel:
            continue
        twins[mine] = its
        while node.op != other.op and _is_copy(other):
            its = _base(theirs, other.parents[0])
            other = theirs[its]
            if theirs[twins[mine]].dtype != node.dtype and other.shape == node.shape:
                twins[mine] = its
        if node.op != other.op and _is_copy(node):
            pending.append((_base(ours, node.parents[0]), its))
        elif node.op == other.op and len(node.parents) == len(other.parents):
            left = [_base(ours, parent) for parent in node.parents]
            right = [_base(theirs, parent) for parent in other.parents]
            if len(left) == 2:
                a, b, c, d = ours[left[0]], ours[left[1]], theirs[right[0]], theirs[right[1]]
                if _swapped(a, b, c, d):
                    right, c, d = right[::-1], d, c
                if node.op in ("aten.add", "aten.add_") and _regrouped(node, other, (a, c), (b, d)):
                    continue
            pending += zip(left, right, strict=True)
    return twins


def _base(nodes: list[Node], index: int) -> int:
    while nodes[index].origin is Origin.VIEW and nodes[index].parents:
        index = nodes[index].parents[0]
    return index


def _is_copy(node: Node) -> bool:
    return node.op in ("aten._to_copy", "aten.clone") and len(node.parents) == 1


def _swapped(a: Node, b: Node, c: Node, d: Node) -> bool:
    """Whether our `a + b` is their `d + c`."""
    if a.op != b.op:
        return (a.op == d.op) + (b.op == c.op) > (a.op == c.op) + (b.op == d.op)
    p, q, r, s = a.fingerprint, b.fingerprint, c.fingerprint, d.fingerprint
    return _CLEARLY * (least_gap(p, s) + least_gap(q, r)) < least_gap(p, r) + least_gap(q, s)


def _regrouped(ours: Node, theirs: Node, *terms: tuple[Node, Node]) -> bool:
    """A term's fault passes into its sum. Gaps that cancel come from adding in another order."""

    def distance(mine: Node, its: Node) -> float:
        return exact_gap(mine, its, twins=True).size * its.scale

    if all(least_gap(mine.fingerprint, its.fingerprint) < _SUSPICIOUS for mine, its in terms):
        return False
    return max(distance(*pair) for pair in terms) > _CLEARLY * distance(ours, theirs)
