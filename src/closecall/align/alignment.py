"""The one alignment of two runs' intermediate values: by value, and by structure where they differ.

It needs only a list of `Node`s for each side, so live runs, recordings and replays share it.
"""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from closecall.align import anchors
from closecall.align.gaps import RELATED, Distance, exact_distance, least_gap, sampled_gap
from closecall.align.names import public_module
from closecall.align.ranks.wholes import as_wholes
from closecall.align.structure import NodePair, Structure
from closecall.align.values import Graph, Matching
from closecall.types.graph import Fingerprint, Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE


class ValueMatch(NamedTuple):
    """A node of the reference, and how far a value of the candidate is from it in float64."""

    node: int
    exact: Distance


class Alignment:
    def __init__(self, reference: Graph, candidate: Graph, results: Iterable[NodePair]) -> None:
        """`results` pairs the nodes that are known to stand for the same thing."""
        self.graphs = reference, candidate
        self.nodes = reference.nodes, candidate.nodes
        self.results = list(results)
        self.structure = Structure(*self.nodes)
        self._matchings: dict[int, Matching] = {}
        self._sliced: dict[object, Distance | None] = {}

    @classmethod
    def of_runs(
        cls,
        nodes: tuple[list[Node], list[Node]],
        roundoffs: tuple[float, float],
        results: Iterable[NodePair],
    ) -> "Alignment":
        """A rank's shard or partial sum stands for the whole value, if that whole is right."""
        reference, candidate = (
            Graph(as_wholes(nodes[side], nodes[1 - side], roundoffs[side]), roundoffs[side])
            for side in (REFERENCE, CANDIDATE)
        )
        return cls(reference, candidate, results)

    def by_value(self, side: int = CANDIDATE) -> Matching:
        """For each node of one side, those of the other that hold an equal value."""
        if side not in self._matchings:
            self._matchings[side] = Matching(self.graphs[side], self.graphs[1 - side])
        return self._matchings[side]

    @cached_property
    def by_structure(self) -> dict[NodePair, tuple[NodePair, ...]]:
        """Values that play the same part in the two programs, equal or not, and their operands."""
        lines, weights = (
            anchors.on_the_same_line(*self.nodes),
            anchors.at_the_same_weight(self.by_value()),
        )
        return self.structure.walk([*self.results, *lines, *weights])

    def match(self, index: int, within: float = math.inf) -> ValueMatch | None:
        """The reference's value that stands for the same thing as one of the candidate's.

        None if only the candidate computes it, or if the two are further apart than `within`.
        """
        node, paired = self.nodes[CANDIDATE][index], None
        if (other := self._paired.get(index)) is not None:
            paired = self._measured(node, other, paired=True)
            same_op = node.op == self.nodes[REFERENCE][other].op
            if paired.exact.size <= (min(within, RELATED) if same_op else 0) + EQUAL_IN_FLOAT64:
                return paired
        found = self._equal(index) or self._nearest(node, within)
        if paired and paired.exact.size <= within:
            # The same values in another order are no better a match than the paired ones.
            nearer = found and found.exact.aligned and found.exact.size < paired.exact.size
            return found if nearer else paired
        return found

    def as_slice(self, index: int) -> Distance | None:
        """Where one side runs a line in slices, the sums over all of them can be compared."""
        line = _line(self.nodes[CANDIDATE][index])
        if line not in self._sliced:
            parts = [lines.get(line, []) for lines in self._lines]
            self._sliced[line] = None
            if all(parts) and len(parts[REFERENCE]) != len(parts[CANDIDATE]):
                reference, candidate = map(Fingerprint.of_parts, parts)
                if reference.numel == candidate.numel:
                    self._sliced[line] = Distance(least_gap(candidate, reference), at_least=True)
        return self._sliced[line]

    def wholes(self, index: int) -> list[int]:
        """The reference's nodes that one of the candidate's may be a slice of, likeliest first."""
        node, matching = self.nodes[CANDIDATE][index], self.by_value()
        equal = matching.partners[index] if index in matching.sliced else ()
        return [
            whole
            for whole in dict.fromkeys((*equal, *self._by_role.get(_role(node), ())))
            if self.nodes[REFERENCE][whole].fingerprint.numel > node.fingerprint.numel
        ]

    @cached_property
    def _by_role(self) -> dict[object, list[int]]:
        found: dict[object, list[int]] = {}
        for index, node in enumerate(self.nodes[REFERENCE]):
            if node.origin is not Origin.VIEW and not node.origin.stored:
                found.setdefault(_role(node), []).append(index)
        return found

    @cached_property
    def _paired(self) -> dict[int, int]:
        """Through copies a node pairs with several. The one in its own dtype shows its error."""
        ranked: dict[int, tuple[tuple[bool, ...], int]] = {}
        # From the results alone: a line's runs may come in another order on each side.
        for pair in self.structure.walk(self.results):
            reference, candidate = self.structure.at(pair)
            if reference.fingerprint.numel == candidate.fingerprint.numel:
                made = reference.origin is not Origin.VIEW
                fit = reference.op == candidate.op, reference.dtype == candidate.dtype, made
                if pair[CANDIDATE] not in ranked or fit > ranked[pair[CANDIDATE]][0]:
                    ranked[pair[CANDIDATE]] = fit, pair[REFERENCE]
        return {index: other for index, (_, other) in ranked.items()}

    @cached_property
    def _lines(self) -> list[dict[object, list[Fingerprint]]]:
        found: list[dict[object, list[Fingerprint]]] = [{}, {}]
        for lines, nodes in zip(found, self.nodes, strict=True):
            for node in nodes:
                if node.origin is not Origin.VIEW:
                    lines.setdefault(_line(node), []).append(node.fingerprint)
        return found

    def _measured(self, node: Node, index: int, *, paired: bool = False) -> ValueMatch:
        return ValueMatch(index, exact_distance(node, self.nodes[REFERENCE][index], paired=paired))

    def _equal(self, index: int) -> ValueMatch | None:
        node, matching = self.nodes[CANDIDATE][index], self.by_value()
        if index not in matching.partners or index in matching.sliced:
            return None
        # All zeros are equal, and stand for nothing.
        return self._measured(node, matching.partners[index][0]) if node.scale else None

    def _nearest(self, node: Node, within: float) -> ValueMatch | None:
        reference, candidate = self.nodes
        near = (i for i in self.graphs[REFERENCE].near(node) if reference[i].output == node.output)
        options = [self._measured(node, index) for index in near]
        aligned = (option for option in options if option.exact.aligned)
        best = min(aligned, key=lambda option: option.exact.size, default=None)
        if best is None or best.exact.size > min(within, RELATED):
            return None
        # A step that only the candidate takes, such as x + 0.04 * x**3, is near a value of its own.
        other = reference[best.node]
        rivals = (candidate[index] for index in self.graphs[CANDIDATE].near(other))
        gaps = (sampled_gap(rival, other, exact=True) for rival in rivals)
        nearest = min((gap for gap in gaps if gap is not None), default=math.inf)
        return best if nearest >= best.exact.size / 2 else None


def _role(node: Node) -> object:
    return public_module(node.place.module), node.place.phase, node.op, node.output


def _line(node: Node) -> object:
    place = node.place
    return public_module(place.module) or place.source, place.autograd_node, node.op, node.output
