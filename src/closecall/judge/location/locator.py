"""The culprit and the cause, for each verdict."""

import dataclasses
import math

from closecall.align.alignment import Alignment
from closecall.align.results import Pair
from closecall.align.values import Graph, Matching, ancestors
from closecall.judge.asks import Inquiry
from closecall.judge.constants import Loose
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.location import causes, precision_loss
from closecall.judge.location.culprits import Blame, culprit_at, tensor_culprit
from closecall.judge.location.divergence import Divergence, Fault, find_divergence, odd_constants
from closecall.judge.location.suspects import Suspects
from closecall.types.finding import Culprit, Phase, Verdict
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, Watch

_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.GRADIENT: "backward",
    Kind.AFTER: "state",
}


def _may_be_rounding(found: Divergence, loose: tuple[Loose, Loose]) -> bool:
    if any(node.origin is Origin.UNSHADOWED for node in (*found.reference, *found.candidate)):
        return True
    if odd_constants(found.candidate, found.reference):
        return False
    stored = []
    for region, (tensors, scalars) in zip((found.reference, found.candidate), loose, strict=True):
        if any(value in scalars for node in region for _, value in node.settings):
            return True
        stored.append([node for node in region if node.origin.stored and node.bits in tensors])
    # A parameter with nothing in its place on the other side was dropped, not folded.
    return all(stored) or any(n.origin is Origin.CONSTANT for nodes in stored for n in nodes)


class Locator:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._alignment = evidence.alignment
        self._graphs = self._alignment.graphs
        self.nodes = self._alignment.nodes[CANDIDATE]

    @property
    def matching(self) -> Matching:
        return self._alignment.by_value()

    def results(self, pairs: list[Pair], side: int = CANDIDATE) -> list[int]:
        """The nodes of these results. Of a split weight, only the parts that differ."""
        sides, found = self._evidence.sides, []
        for pair in pairs:
            gap = exact_gap(pair, sides) if len(pair.sides[side].names) > 1 else None
            found += pair.nodes(side, sides[side].exact, gap)
        return found

    def divergence(self, pairs: list[Pair]) -> Divergence | None:
        """Forward first: whatever differs there makes the gradients differ too."""
        pairs = [pair for pair in pairs if pair.kind is not Kind.GRADIENT] or pairs
        found = self._divergence(pairs, self._alignment)
        if found is None or not _may_be_rounding(found, self._evidence.loose):
            return found
        # That may be a harmless fold or kernel, so look again with room for its rounding.
        reference, candidate = (
            Graph(graph.nodes, graph.roundoff, *constants)
            for graph, constants in zip(self._graphs, self._evidence.loose, strict=True)
        )
        later = self._divergence(pairs, Alignment(reference, candidate, self._alignment.results))
        return later if later and later.node.place != found.node.place else found

    def _divergence(self, pairs: list[Pair], alignment: Alignment) -> Divergence | None:
        def suspects(side: int) -> Suspects:
            backward = pairs[0].kind is Kind.GRADIENT
            cotangents = self._evidence.sides[side].exact.cotangents if backward else ()
            results = [self.results([pair], side) for pair in pairs]
            return Suspects(alignment.by_value(side), results, cotangents)

        return find_divergence(suspects(CANDIDATE), suspects(REFERENCE))

    def other_maths(self, pairs: list[Pair], found: Divergence | None) -> Blame:
        if found is None:
            return self._at_result(pairs[0])
        nodes = self._graphs[REFERENCE if found.fault is Fault.OMITTED else CANDIDATE].nodes
        blame = Blame(culprit_at(found.node, nodes), causes.explain(found))
        upstream = ancestors(self.nodes, self.results(pairs))
        rulings = [self._evidence.rulings[pair] for pair in pairs]
        if all(ruling.excess == math.inf for ruling in rulings) and (
            node := causes.overflows_float64(self.nodes, upstream)
        ):
            cause = (
                f"{node.op} overflows even float64, so the maths beyond it could not be compared"
            )
            return Blame(culprit_at(node, self.nodes), cause, verdict=Verdict.IMPRECISE)
        return blame

    def lost_digits(self, results: list[int]) -> Inquiry[Blame]:
        runs = self._evidence.sides[CANDIDATE]
        loss = precision_loss.find_loss(self.matching, results)
        if loss is None:
            return Blame()
        node = loss.node
        if (narrow := precision_loss.narrow_source(self.nodes, loss.index)) and narrow is not node:
            cause = f"it rounds a table's values to {narrow.dtype}, and {node.op} magnifies that"
            advice = ("keep positions and frequencies in float32",)
            return Blame(culprit_at(narrow, self.nodes), cause, advice)
        if node.origin is Origin.COMPUTED and runs.aligned and not runs.other_runtime:
            asked = frozenset({loss.index - node.output})
            audit = yield runs.ask("kernel audit", watch=Watch.PINNED, check_kernels=asked)
            if loss.index < len(audit.nodes) and audit.nodes[loss.index].op == node.op:
                node = audit.nodes[loss.index]
        culprit = culprit_at(node, self.nodes)
        if node.kernel_wrong:
            cause = (
                f"the {node.dtype} kernel of {node.op} is wrong even on inputs that leave nothing "
                "to round; in float64 it is right"
            )
            return Blame(culprit, cause, verdict=Verdict.DIFFERENT)
        cause = precision_loss.explain_loss(loss, self.nodes, runs.pinned, node)
        return Blame(culprit, cause, (precision_loss.advice(node),))

    def first_other_bits(self, pairs: list[Pair]) -> Culprit | None:
        """The first value that is the same in exact arithmetic and not in real."""
        evidence = self._evidence
        compiled = [runs.side for runs in evidence.sides if runs.pinned.compiled]
        if not all(
            evidence.repeats_when_observed(pair, side) for side in compiled for pair in pairs
        ):
            # The nodes hold the source program's bits, not those of the compiled code.
            return None
        reference, matching = self._graphs[REFERENCE].nodes, self.matching
        for index in sorted(ancestors(self.nodes, self.results(pairs))):
            node = self.nodes[index]
            if index not in matching.partners or index in matching.sliced:
                continue
            twin = reference[matching.partners[index][0]]
            # In float64 the shadow is the real value, so no error shows.
            rounded = node.error or twin.error or node.roundoff == twin.roundoff
            maker = self._maker(node)
            named = maker.name if maker.origin.stored else maker.place.source
            if twin.bits != node.bits and rounded and named and node.scale:
                return culprit_at(maker, self.nodes)
        return None

    def _maker(self, node: Node) -> Node:
        while node.origin is Origin.VIEW:
            node = self.nodes[node.parents[0]]
        return node

    def _at_result(self, pair: Pair) -> Blame:
        """Every value has a counterpart, so the results are those values in other places."""
        culprit = tensor_culprit(pair.name, _PHASES[pair.kind])
        nodes = self.results([pair])
        if not nodes or self.nodes[nodes[0]].origin.stored:
            return Blame(culprit)
        made = culprit_at(self.nodes[nodes[0]], self.nodes)
        return Blame(dataclasses.replace(made, tensor=pair.name))
