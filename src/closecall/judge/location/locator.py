"""Searching the two sides' aligned values for where a difference starts."""

import dataclasses
from collections.abc import Sequence

from closecall.align.alignment import Alignment
from closecall.align.elements import Containment
from closecall.align.gaps import RELATED, exact_distance
from closecall.align.results import Pair
from closecall.align.structure import NodePair
from closecall.align.values import Graph, Matching
from closecall.judge.accuracy import WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.location import precision_loss
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.divergence import Divergence, find_divergence, odd_constants
from closecall.judge.location.loss_origins import origin_of_loss
from closecall.judge.location.roundings import first_with_other_bits
from closecall.judge.location.spans import SpanFinder
from closecall.judge.location.suspects import Suspects
from closecall.judge.observed import Observed
from closecall.types.finding import Culprit, Verdict
from closecall.types.graph import Node, Origin
from closecall.types.precision import FLOAT32
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, Watch

Sides = tuple[Sequence[int], Sequence[int]]


# Tables that differ by rounded constants stay well within this; one with another formula does not.
_BEYOND_ROUNDING = 200 * FLOAT32.roundoff


def forward_first(pairs: list[Pair]) -> list[Pair]:
    """Whatever differs in the forward pass makes the gradients differ too."""
    return [pair for pair in pairs if pair.kind is not Kind.GRADIENT] or pairs


class Locator:
    def __init__(
        self,
        evidence: Evidence,
        containment: tuple[Containment, Containment] | None = None,
        patches: Sequence[NodePair] = (),
    ) -> None:
        """`containment` and `patches` are what further runs have shown and changed."""
        self._evidence, self._containment, self._patches = evidence, containment, patches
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

    def divergence(self, pairs: list[Pair], also: Sides = ((), ())) -> Divergence | None:
        """`also` has further nodes of each side that should match, and may not."""
        found = self._divergence(pairs, also, self._alignment)
        if found is None or not self.may_be_rounding(found):
            return found
        # That may be a harmless fold or kernel, so look again with room for its rounding.
        reference, candidate = (
            Graph(graph.nodes, graph.roundoff, *constants)
            for graph, constants in zip(self._graphs, self._evidence.loose, strict=True)
        )
        lenient = Alignment(reference, candidate, self._alignment.results)
        later = self._divergence(pairs, also, lenient)
        return later if later and later.node.place != found.node.place else found

    def may_be_rounding(self, found: Divergence) -> bool:
        if any(node.origin is Origin.UNSHADOWED for node in (*found.reference, *found.candidate)):
            return True
        if odd_constants(found.candidate, found.reference) or self._is_another_table(found):
            return False
        stored = []
        regions = found.reference, found.candidate
        for region, (tensors, scalars) in zip(regions, self._evidence.loose, strict=True):
            if any(value in scalars for node in region for _, value in node.settings):
                return True
            stored.append([node for node in region if node.origin.stored and node.bits in tensors])
        # A parameter with nothing in its place on the other side was dropped, not folded.
        return all(stored) or any(n.origin is Origin.CONSTANT for nodes in stored for n in nodes)

    def _is_another_table(self, found: Divergence) -> bool:
        """A small fault in a table fades on its way, until it passes for rounding."""
        if found.span is None:
            return False
        reference, candidate = self._alignment.structure.at(found.span.ends)
        regions = (*found.reference, *found.candidate)
        if any(node.live or (node.origin.stored and node.precision.is_half) for node in regions):
            return False
        least = _BEYOND_ROUNDING + WITHIN_NOISE * max(
            reference.relative_error, candidate.relative_error
        )
        same_size = reference.fingerprint.numel == candidate.fingerprint.numel
        return (
            same_size and least < exact_distance(candidate, reference, paired=False).size < RELATED
        )

    def _divergence(
        self, pairs: list[Pair], also: Sides, alignment: Alignment
    ) -> Divergence | None:
        def suspects(side: int) -> Suspects:
            results = [*(self.results([pair], side) for pair in pairs), also[side]]
            backward = any(self.nodes[index].place.phase == "backward" for index in also[CANDIDATE])
            backward = pairs[0].kind is Kind.GRADIENT if pairs else backward
            return Suspects(
                alignment.by_value(side),
                results,
                self._evidence.sides[side].exact.cotangents if backward else (),
                right=self._containment[side].right if self._containment else (),
                patched={pair[side] for pair in self._patches},
            )

        both = suspects(REFERENCE), suspects(CANDIDATE)
        # One rank's graph has the structure of a shard, and not that of the whole.
        ranks = any(run.ranks for run in self._evidence.plain)
        incomplete = self._containment and (
            self._containment[0].incomplete,
            self._containment[1].incomplete,
        )
        return find_divergence(*both, None if ranks else SpanFinder(alignment, both, incomplete))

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
        if rounded := origin_of_loss(self.matching, loss.index):
            return rounded
        if node.origin is Origin.COMPUTED and runs.aligned and not runs.other_runtime:
            node = yield from _with_kernel_audit(node, loss.index, runs)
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
        node = first_with_other_bits(self._alignment, self.results(pairs))
        return culprit_at(node, self.nodes) if node else None


def _with_kernel_audit(node: Node, index: int, runs: Observed) -> Inquiry[Node]:
    """The op is replayed on its real operands, so nothing else in the run needs a shadow."""
    audit = yield runs.ask(
        "kernel audit",
        watch=Watch.PINNED,
        backward=runs.request.backward and node.place.phase == "backward",
        check_kernels=frozenset({index - node.output}),
        shadows=False,
        fingerprints=False,
    )
    if index >= len(audit.nodes) or (audited := audit.nodes[index]).op != node.op:
        return node
    return dataclasses.replace(
        node, kernel_error=audited.kernel_error, kernel_wrong=audited.kernel_wrong
    )
