"""Aligning values of other sizes, such as padded and unpadded ones, by their single elements.

Sums cannot match those. But in float64 an element is as good as a name: two that agree in eleven
digits are the same quantity.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.align.values import ancestors
from closecall.measure import sizes
from closecall.types.graph import Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64, FLOAT32

# Elements this far below their value's RMS may be zero in theory, and name nothing.
_NEGLIGIBLE = 1e-6
# A few shared elements are chance: the first token's attention gives just its value vector.
_LEAST_SHARE = 0.25
# Which of these runs depends on the shapes, so they count as one op.
_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm", "aten.mv", "aten.addmv")

# A stored table of sines and cosines keeps a length to this share.
_ROUNDED_TABLE = 4 * FLOAT32.roundoff

Values = tuple[Mapping[int, Tensor], Mapping[int, Tensor]]


class Containment(NamedTuple):
    """One side's nodes, by what the other side has of their elements."""

    # The other side has all of them, or all that it needs: the rest are padding.
    right: set[int]
    # It has some or none of them.
    incomplete: set[int]


def can_be_contained(node: Node) -> bool:
    return node.origin is Origin.COMPUTED and node.precision.rounds and node.scale > 0


def find_containment(
    nodes: tuple[list[Node], list[Node]], values: Values
) -> tuple[Containment, Containment]:
    """`values` has exact values by node, whole or as samples that were chosen by value."""
    found = _containment(nodes, values)
    for side, rotated in enumerate(_only_rotated(nodes, values, found)):
        found[side].right.update(rotated)
    for graph, containment in zip(nodes, found, strict=True):
        containment.incomplete.difference_update(containment.right)
        for index, node in enumerate(graph):
            shows = node.origin is Origin.VIEW or node.op in ("aten.clone", "aten._to_copy")
            if shows and node.parents and node.parents[0] in containment.right:
                # A slice may take the padding, or the wrong rows.
                whole = node.fingerprint.numel >= graph[node.parents[0]].fingerprint.numel
                containment.right.update([index] * whole)
    return found


def _only_rotated(
    nodes: tuple[list[Node], list[Node]], values: Values, found: tuple[Containment, Containment]
) -> tuple[set[int], set[int]]:
    """Sums whose rows keep their lengths, in every run of their line, on a side that pads.

    Left padding shifts all positions alike. A rotary embedding then turns every query and key
    further, and their products stay the same.
    """
    lengths, totals = [], []
    for graph, kept, containment in zip(nodes, values, found, strict=True):
        right = {_line(graph[index]) for index in containment.right}
        sums = (i for i in containment.incomplete if graph[i].op == "aten.add" and kept[i].ndim > 2)
        lengths.append({i: kept[i].norm(dim=-1) for i in sums if _line(graph[i]) not in right})
    rotated = _containment(nodes, (lengths[0], lengths[1]), _ROUNDED_TABLE)
    for graph, containment in zip(nodes, rotated, strict=True):
        totals.append(sum(graph[index].fingerprint.numel for index in containment.right))
    return (rotated[0].right, rotated[1].right) if totals[0] != totals[1] else (set(), set())


def _containment(
    nodes: tuple[list[Node], list[Node]], values: Values, tolerance: float = EQUAL_IN_FLOAT64
) -> tuple[Containment, Containment]:
    elements = [
        {index: _telling(value, own[index]) for index, value in kept.items()}
        for own, kept in zip(nodes, values, strict=True)
    ]
    found = Containment(set(), set()), Containment(set(), set())
    holders: list[dict[int, list[int]]] = [{}, {}]
    for side, other in ((0, 1), (1, 0)):
        pools = _pools(nodes[other], elements[other])
        for index, own in elements[side].items():
            if not len(own):
                continue
            node = nodes[side][index]
            pool = pools.get(_family(node))
            if (
                pool is not None
                and (owners := pool.owners(own, tolerance * (node.scale + own.abs()))) is not None
            ):
                found[side].right.add(index)
                holders[side][index] = owners
            else:
                found[side].incomplete.add(index)
    for side, other in ((0, 1), (1, 0)):
        padded = _padded(nodes[side], nodes[other], holders[side], found[side].incomplete)
        found[other].right.update(padded)
    return found


class _Pool(NamedTuple):
    """All that one op gave on one side, sorted, with the node that each element is from."""

    elements: Tensor
    nodes: Tensor
    lengths: Mapping[int, int]

    def owners(self, wanted: Tensor, tolerance: Tensor) -> list[int] | None:
        """The nodes that hold the elements. None if some element is in none."""
        at = nearest(self.elements, wanted)
        if ((self.elements[at] - wanted).abs() > tolerance).any():
            return None
        nodes, hits = self.nodes[at].unique(return_counts=True)
        held = zip(nodes.tolist(), hits.tolist(), strict=True)
        return [i for i, n in held if n >= _LEAST_SHARE * min(len(wanted), self.lengths[i])]


def _pools(nodes: list[Node], elements: Mapping[int, Tensor]) -> dict[str, _Pool]:
    """By op: a ReLU's elements are all among its operand's, which does not make it right."""
    members = defaultdict(list)
    for index, own in elements.items():
        if len(own):
            members[_family(nodes[index])].append(index)
    pools = {}
    for family, indices in members.items():
        values, order = torch.cat([elements[index] for index in indices]).sort()
        owners = torch.cat([torch.full_like(elements[i], i, dtype=torch.int32) for i in indices])
        pools[family] = _Pool(values, owners[order], {i: len(elements[i]) for i in indices})
    return pools


def _padded(
    nodes: list[Node], others: list[Node], holders: Mapping[int, list[int]], incomplete: set[int]
) -> set[int]:
    """The other side's nodes that hold right values of this side, and more.

    One that holds the first of several chunks is right only if the later chunks are, too.
    """
    first_wrong = {_line(nodes[index]): index for index in sorted(incomplete, reverse=True)}
    runs: dict[object, int] = defaultdict(int)
    for node in others:
        runs[_line(node)] += 1
    behind: dict[int, set[int]] = {}
    padded, refuted = set[int](), set[int]()
    for index, owners in holders.items():
        wrong = first_wrong.get(_line(nodes[index]))
        for owner in owners:
            # A loop over layers runs a line on both sides, and its later turns prove nothing here.
            if wrong is not None and runs[_line(others[owner])] > 1 and wrong not in behind:
                behind[wrong] = ancestors(nodes, [wrong])
            if wrong is not None and (
                runs[_line(others[owner])] == 1 or index not in behind[wrong]
            ):
                refuted.add(owner)
            elif others[owner].fingerprint.numel != nodes[index].fingerprint.numel:
                padded.add(owner)
    return padded - refuted


def _line(node: Node) -> object:
    return node.place, node.op, node.output


def _family(node: Node) -> str:
    is_product = node.op in _PRODUCTS or "scaled_dot_product" in node.op
    return _PRODUCTS[0] if is_product else node.op.removesuffix("_")


def _telling(values: Tensor, node: Node) -> Tensor:
    flat = (values.abs() if values.is_complex() else values).flatten().cpu()
    size = flat.abs()
    return flat[(size > _NEGLIGIBLE * node.scale) & (size < sizes.SENTINEL * max(node.scale, 1))]


def nearest(pool: Tensor, wanted: Tensor) -> Tensor:
    above = torch.searchsorted(pool, wanted).clamp_(max=len(pool) - 1)
    below = (above - 1).clamp_(min=0)
    return torch.where((pool[above] - wanted).abs() <= (pool[below] - wanted).abs(), above, below)
