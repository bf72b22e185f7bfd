"""Which rank is to blame, and the faults that only a distributed program can have."""

import dataclasses

from torch import Tensor

from closecall.align.names import unwrapped
from closecall.align.ranks.orders import wrong_join
from closecall.align.ranks.wholes import SCALINGS, Wholes, reduction
from closecall.align.results import Pair
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.location.causes import draws_of
from closecall.judge.location.culprits import Blame, culprit_at, tensor_culprit
from closecall.judge.location.divergence import Divergence
from closecall.judge.location.locator import Locator, forward_first
from closecall.judge.ranks.outliers import find_outlier
from closecall.judge.weights.common import common_module
from closecall.measure import sizes
from closecall.types.finding import Culprit, Verdict
from closecall.types.graph import Node
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind
from closecall.types.wording import count


def blame_ranks(evidence: Evidence, blame: Blame) -> Blame:
    verdict = blame.verdict or evidence.verdict
    pairs = forward_first(evidence.ruled(Verdict.DIFFERENT))
    distributed = any(runs.plain.ranks for runs in evidence.sides)
    if not (distributed and pairs and blame.culprit) or blame.culprit.phase == "state":
        return blame
    locator = Locator(evidence)
    found = locator.divergence(pairs) if verdict is Verdict.DIFFERENT else None
    if found and _draws_otherwise(found):
        cause = "both sides draw random numbers, but a rank draws only those for its own share"
        advice = ("switch dropout off with eval(), or draw the noise outside and pass it in",)
        return Blame(blame.culprit, cause, advice, Verdict.INCONCLUSIVE)
    if verdict is Verdict.DIFFERENT and evidence.sides[CANDIDATE].plain.ranks:
        blame = _Case(evidence, locator, pairs[0], found).blame(blame, blame.culprit)
    return blame


def _draws_otherwise(found: Divergence) -> bool:
    def laws(nodes: tuple[Node, ...]) -> set[object]:
        return {v for n in draws_of(nodes) for _, v in n.settings if isinstance(v, float)}

    candidate, reference = (
        {n.shape for n in draws_of(nodes)} for nodes in (found.candidate, found.reference)
    )
    return (
        bool(candidate and reference)
        and candidate != reference
        and laws(found.candidate) == laws(found.reference)
    )


class _Case:
    def __init__(
        self, evidence: Evidence, locator: Locator, pair: Pair, found: Divergence | None
    ) -> None:
        self._evidence, self._locator, self._pair, self._found = evidence, locator, pair, found
        reference, candidate = evidence.sides
        self._nodes, self._reference = candidate.nodes, reference.nodes
        self._count = len(candidate.plain.ranks)
        self._wholes = Wholes(self._nodes, self._reference, candidate.pinned.precision.roundoff)
        blamed = (i for i, node in enumerate(locator.nodes) if found and node is found.node)
        # None if no value is wrong, or if the blamed one is the reference's.
        self._index = next(blamed, None)

    def blame(self, blame: Blame, culprit: Culprit) -> Blame:
        index, rows = self._index, self._ranks_with_wrong_rows()
        if index is not None and _is_joining(self._nodes[index]):
            culprit = Culprit(phase="forward", tensor=self._pair.name, rank=culprit.rank)
        if rows and not self._found:
            cause = "the ranks' rows are right, but not in the order of the ranks"
            return Blame(Culprit(phase="forward", tensor=self._pair.name, rank=rows[0]), cause)
        known = self._unjoined() or self._never_reduced() or self._terms(culprit)
        known = known or self._factor(culprit) or self._order()
        if known:
            return known
        if self._found and (outlier := find_outlier(self._wholes, self._found.node.place, index)):
            if outlier.node:
                return Blame(culprit_at(outlier.node, self._nodes), outlier.cause)
            return Blame(dataclasses.replace(culprit, rank=outlier.rank), outlier.cause)
        if index is not None and _takes_statistics_of_a_shard(self._wholes, index):
            cause = "each rank takes the batch statistics of its own rows alone"
            return Blame(culprit, cause, ("use nn.SyncBatchNorm, or compare after eval()",))
        if rows and len(rows) < self._count:
            culprit = dataclasses.replace(culprit, rank=rows[0])
        elif self._found and (index is None or len(self._wholes.peers[index]) > 1):
            note = "no rank stands out at this step, so the first is named"
            blame = dataclasses.replace(blame, notes=(*blame.notes, note))
        if index is not None and reduction(self._nodes[index]):
            culprit = self._with_tensor(culprit)
        return dataclasses.replace(blame, culprit=culprit)

    def _unjoined(self) -> Blame | None:
        """An output with a shape that says it is a shard."""
        reference, candidate = (
            self._pair.real(*side).shape for side in enumerate(self._evidence.plain)
        )
        if self._pair.kind is not Kind.OUTPUT or len(reference) != len(candidate):
            return None
        axes = [axis for axis in range(len(candidate)) if candidate[axis] < reference[axis]]
        if len(axes) != 1 or candidate[axes[0]] != -(-reference[axes[0]] // self._count):
            return None
        cause = f"each rank returns only its own share of axis {axes[0]}"
        way = f"return a DTensor with Shard({axes[0]})" if axes[0] else 'pass combine="cat"'
        culprit = Culprit(phase="forward", tensor=self._pair.name)
        return Blame(culprit, cause, (f"look for a missing all-gather; if it is meant, {way}",))

    def _never_reduced(self) -> Blame | None:
        """The ranks compute their terms of a gradient, and the weight gets none of them."""
        pair, (reference, candidate) = self._pair, self._evidence.sides
        if pair.kind is not Kind.GRADIENT or pair.nodes(CANDIDATE, candidate.exact):
            return None
        due = {self._reference[i].fingerprint for i in pair.nodes(REFERENCE, reference.exact)}
        wholes = self._wholes
        terms = [i for i, term in wholes.terms.items() if term.whole.fingerprint in due]
        if not terms or not wholes.reduced.isdisjoint(terms):
            return None
        names = [wrong.name for wrong in self._evidence.ruled(Verdict.DIFFERENT)]
        module = common_module(names)
        cause = (
            "each rank computes its own term of this gradient, but no collective adds them up, "
            "and the weight gets none"
        ) + f"; {count(len(names), 'gradient')} in {module or 'the model'} differ" * (
            len(names) > 1
        )
        culprit = dataclasses.replace(tensor_culprit(pair.name, "backward"), rank=0)
        return Blame(culprit, cause, ("switch gradient sync on for the last backward pass",))

    def _terms(self, culprit: Culprit) -> Blame | None:
        if self._index is None or (term := self._wholes.terms.get(self._index)) is None:
            return None
        if term.repeated and self._index in self._wholes.reduced:
            bias = unwrapped(term.repeated.name or "the bias")
            cause = f"each of the {self._count} ranks adds {bias} before they sum their results"
            return Blame(culprit, cause, ("add the bias once, after the all-reduce",))
        cause = (
            "each rank holds only its own term of the reference's value, and no collective "
            "adds them up before they are used"
        )
        advice = "look for a missing all-reduce"
        if self._pair.kind is Kind.OUTPUT:
            combine = "sum" if term.divisor == 1 else "mean"
            advice += f'; if the ranks are meant to return terms, pass combine="{combine}"'
        return Blame(self._with_tensor(culprit), cause, (advice,))

    def _factor(self, culprit: Culprit) -> Blame | None:
        """A reduction, or else the result, that is a number of ranks times the reference's."""
        node = None if self._index is None else self._nodes[self._index]
        if node and not (reduction(node) or _is_joining(node) or node.op in SCALINGS):
            return None
        excess = None if self._index is None else self._wholes.excess(self._index)
        reference, candidate = (
            self._pair.exact(runs.side, runs.exact) for runs in self._evidence.sides
        )
        for n in (n for n in range(2, self._count + 1) if self._count % n == 0):
            for factor, words, mistake in (
                (n, f"{n} times", "sum where they should average"),
                (1 / n, f"1/{n} of", "average where they should sum"),
            ):
                if excess == factor or _is_multiple(candidate, reference, factor):
                    cause = f"it is exactly {words} the reference's, as if the ranks {mistake}"
                    advice = "check the reduction, and that combine= says what each rank returns"
                    return Blame(self._with_tensor(culprit), cause, (advice,))
        if self._index is not None and self._wholes.sums_replicas(self._index):
            cause = "every rank already holds the whole value, so their sum is a multiple of it"
            return Blame(self._with_tensor(culprit), cause, ("leave this all-reduce out",))
        return None

    def _order(self) -> Blame | None:
        index = self._index
        if index is None or (joiner := wrong_join(self._locator.matching, index)) is None:
            return None
        cause = "the ranks' shards are right, but are put together in a wrong order"
        return Blame(culprit_at(self._nodes[joiner], self._nodes), cause)

    def _with_tensor(self, culprit: Culprit) -> Culprit:
        """Names the gradient, unless the fault lies in another module on the way to it."""
        named = tensor_culprit(self._pair.name)
        if self._pair.kind is not Kind.GRADIENT or culprit.module not in (None, named.module):
            return culprit
        return dataclasses.replace(culprit, tensor=named.tensor, module=named.module)

    def _ranks_with_wrong_rows(self) -> list[int]:
        """Where the output was joined from the ranks' rows."""
        pair, trace = self._pair, self._evidence.sides[CANDIDATE].exact
        made = [trace.nodes[index] for index in pair.nodes(CANDIDATE, trace)]
        gap = exact_gap(pair, self._evidence.sides)
        if gap is None or not (made and made[0].op == "aten.cat" and _is_joining(made[0])):
            return []
        parts = gap.split([trace.nodes[parent].shape[0] for parent in made[0].parents])
        floor = EQUAL_IN_FLOAT64 * sizes.peak(pair.exact(CANDIDATE, trace))
        return [rank for rank, part in enumerate(parts) if (part > floor).any()]


def _is_joining(node: Node) -> bool:
    """Of the ranks' outputs, which no line of the user's program asks for."""
    unplaced = node.place.source is None and node.place.module is None
    return node.place.phase == "forward" and unplaced and not node.origin.stored


def _takes_statistics_of_a_shard(wholes: Wholes, index: int) -> bool:
    node = wholes.own[index]
    if "batch_norm" not in node.op or not dict(node.settings).get("training"):
        return False
    shapes = (n.shape for n in wholes.other.nodes if n.op == node.op and not n.output)
    return any(shape[1:] == node.shape[1:] and shape > node.shape for shape in shapes)


def _is_multiple(candidate: Tensor, reference: Tensor, factor: float) -> bool:
    alike = reference.shape == candidate.shape
    return (
        alike
        and sizes.relative(sizes.distance(candidate, reference * factor), candidate)
        < EQUAL_IN_FLOAT64
    )
