"""The rank whose ops are unlike the others'. A shard's values alone would not show it."""

from collections import Counter
from typing import NamedTuple

from closecall.align.names import unwrapped_module
from closecall.align.ranks.wholes import Wholes, reduction
from closecall.types.graph import Node, Origin, Place


class Outlier(NamedTuple):
    rank: int
    cause: str
    # None for a step that the rank leaves out.
    node: Node | None = None


def find_outlier(wholes: Wholes, place: Place, blamed: int | None) -> Outlier | None:
    """In the module of `place`, where the node `blamed`, or else one of the reference's, is."""
    nodes = wholes.own
    here = [index for index, node in enumerate(nodes) if _computes_at(node, place)]
    other = Counter(_spelling(node) for node in wholes.other.nodes if _computes_at(node, place))
    by_rank = [Counter[tuple[object, ...]]() for _ in range(wholes.count)]
    for index in here:
        by_rank[_rank(nodes[index])][_spelling(nodes[index])] += 1
    peers = [] if blamed is None else wholes.peers[blamed]
    if blamed is not None and (sound := [index for index in peers if index in wholes.sound]):
        node, right = nodes[blamed], nodes[sound[0]]
        if _spelling(node) != _spelling(right):
            return _runs(node, _rank(right))
        cause = f"rank {_rank(right)} gets a right value here, and rank {_rank(node)} does not"
        return Outlier(_rank(node), cause, node)
    distances = [((own - other) + (other - own)).total() for own in by_rank]
    rank, nearest = distances.index(max(distances)), distances.index(min(distances))
    if rank == nearest:
        return None
    odd = by_rank[rank] - other - by_rank[nearest]
    for node in (nodes[index] for index in here if index not in wholes.sound):
        if _rank(node) == rank and _spelling(node) in odd:
            return _runs(node, nearest)
    if by_rank[nearest] - by_rank[rank] and len(peers) < wholes.count:
        return Outlier(rank, f"rank {rank} leaves out a step that rank {nearest} takes")
    return None


def _runs(node: Node, right: int) -> Outlier:
    settings = ", ".join(f"{k}={v!r}" for k, v in node.settings if isinstance(v, float | str))
    spelled = f"{node.op}({settings})" if settings else node.op
    return Outlier(
        _rank(node), f"rank {_rank(node)} runs {spelled} here, unlike rank {right}", node
    )


def _rank(node: Node) -> int:
    return node.place.rank or 0


def _computes_at(node: Node, place: Place) -> bool:
    if node.origin is not Origin.COMPUTED or not node.parents or node.output or reduction(node):
        return False
    modules = {unwrapped_module(at.module or "") for at in (node.place, place)}
    return node.place.phase == place.phase and len(modules) == 1


def _spelling(node: Node) -> tuple[object, ...]:
    """Without whole numbers, which are mostly sizes, and differ between shards."""
    return node.op, *(item for item in node.settings if isinstance(item[1], float | str))
