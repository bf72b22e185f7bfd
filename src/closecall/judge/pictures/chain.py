"""The way through a model: one chain of ops, so that each value is computed from the last."""

import math
from collections.abc import Container

from closecall.align.values import vanishes
from closecall.types.graph import Node, Origin

# In each pass. More would be closer together than a screen can show.
_MOST_POINTS = 200


def flows(node: Node) -> bool:
    """Views repeat their base, and masks and tables are not on the way through the model."""
    made = node.origin is not Origin.VIEW and not node.origin.stored
    on_the_way = node.live or node.place.phase == "backward"
    return bool(made and on_the_way and node.roundoff and node.fingerprint.numel)


class Chains:
    """For each node, the longest chain that leads to it within its pass."""

    def __init__(self, nodes: list[Node], cotangents: Container[int], culprit: int | None) -> None:
        self._nodes = nodes
        # The culprit, and all that is computed from it.
        self.reached = set() if culprit is None else {culprit}
        self.flowing = list(map(flows, nodes))
        self.lengths = list(map(int, self.flowing))
        self._starts: set[int] = set()
        self._behind: list[int | None] = [None] * len(nodes)
        lengths, reached = self.lengths, self.reached
        for index, node in enumerate(nodes):
            longest, phase = 0, node.place.phase
            for parent in node.parents:
                if parent in reached:
                    reached.add(index)
                in_pass = nodes[parent].place.phase == phase or parent in cotangents
                if lengths[parent] > longest and in_pass:
                    longest, self._behind[index] = lengths[parent], parent
            # Before length come a start at an input or a cotangent, and the way past the culprit.
            if node.origin is Origin.INPUT or index in cotangents:
                self._starts.add(index)
                longest, self._behind[index] = len(nodes), None
            if index == culprit and (node.from_input or phase == "backward"):
                longest += 2 * len(nodes)
            lengths[index] += longest

    def to(self, end: int | None) -> list[int]:
        chain = []
        while end is not None:
            node = self._nodes[end]
            shown = self.flowing[end] or (end in self._starts and node.roundoff)
            if shown and not vanishes(node):
                chain.append(end)
            end = self._behind[end]
        return chain[::-1]


def thinned(chain: list[int], culprit: int | None) -> list[int]:
    """Evenly spaced, but with the culprit and its neighbours."""
    step = math.ceil(len(chain) / _MOST_POINTS) or 1
    at = chain.index(culprit) if culprit is not None else 0
    return [index for i, index in enumerate(chain) if i % step == 0 or abs(i - at) <= 1]
