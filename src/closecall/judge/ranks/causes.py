"""Which rank is to blame, and the faults that only a distributed program can have."""

import dataclasses
from collections import Counter

from closecall.judge import sizes
from closecall.judge.asks import CANDIDATE, REFERENCE
from closecall.judge.causes import draws_of
from closecall.judge.divergence import Divergence, Fault
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.location import Blame, Locator, culprit_at, tensor_culprit
from closecall.judge.names import unwrapped, unwrapped_module
from closecall.judge.pairs import Pair
from closecall.judge.ranks.wholes import Wholes, reduces
from closecall.model.finding import Culprit, Verdict
from closecall.model.graph import Node, Origin, Place
from closecall.model.trace import Kind

# Exact values that are the same agree to far more digits than this, and wrong ones to far fewer.
_SAME_VALUES = 1e-10


def blame_ranks(evidence: Evidence, verdict: Verdict, blame: Blame) -> tuple[Verdict, Blame]:
    pairs = evidence.ruled(Verdict.DIFFERENT)
    pairs = [pair for pair in pairs if pair.kind is not Kind.GRADIENT] or pairs
    distributed = any(runs.plain.ranks for runs in evidence.sides)
    if not (distributed and pairs and blame.culprit) or blame.culprit.phase == "state":
        return verdict, blame
    locator = Locator(evidence)
    found = locator.divergence(pairs) if verdict is Verdict.DIFFERENT else None
    if found and _draws_otherwise(found):
        cause = "both sides draw random numbers, but a rank draws only those for its own share"
        advice = ["switch dropout off with eval(), or draw the noise outside and pass it in"]
        return Verdict.INCONCLUSIVE, Blame(blame.culprit, cause, advice, Verdict.INCONCLUSIVE)
    if verdict is Verdict.DIFFERENT and evidence.sides[CANDIDATE].plain.ranks:
        blame = _Case(evidence, locator, pairs, found).blame(blame, blame.culprit)
    return verdict, blame


def _draws_otherwise(found: Divergence) -> bool:
    def laws(nodes: tuple[Node, ...]) -> set[object]:
        return {v for n in draws_of(nodes) for _, v in n.settings if isinstance(v, float)}

    ours, theirs = ({n.shape for n in draws_of(nodes)} for nodes in (found.ours, found.theirs))
    return bool(ours and theirs) and ours != theirs and laws(found.ours) == laws(found.theirs)


class _Case:
    def __init__(
        self, evidence: Evidence, locator: Locator, pairs: list[Pair], found: Divergence | None
    ) -> None:
        self._evidence, self._pairs, self._found = evidence, pairs, found
        reference, candidate = evidence.sides
        self._nodes, self._theirs = candidate.nodes, reference.nodes
        self._count = len(candidate.plain.ranks)
        self._wholes = Wholes(self._nodes, self._theirs, candidate.pinned.roundoff)
        blamed = (i for i, node in enumerate(locator.nodes) if found and node is found.node)
        self._index = next(blamed, None)

    def blame(self, blame: Blame, culprit: Culprit) -> Blame:
        node = None if self._index is None else self._nodes[self._index]
        if term := self._wholes.terms.get(-1 if self._index is None else self._index):
            if term.repeated and self._index in self._wholes.reduced:
                bias = unwrapped(term.repeated.name or "the bias")
                cause = f"each of the {self._count} ranks adds {bias} before they sum their results"
                return Blame(culprit, cause, ["add the bias once, after the all-reduce"])
            cause = (
                "each rank holds only its own term of the reference's value, and no collective "
                "adds them up before they are used"
            )
            return Blame(self._with_tensor(culprit), cause, ["look for a missing all-reduce"])
        if (node is None or reduces(node) or _is_ours(node)) and (scaled := self._scaled(culprit)):
            return scaled
        rows = self._ranks_with_wrong_rows()
        if rows and (node is None or _is_ours(node)) and not self._found:
            cause = "the ranks' rows are right, but not in the order of the ranks"
            return Blame(Culprit(phase="forward", tensor=culprit.tensor, rank=rows[0]), cause)
        if self._found and (stray := self._stray(self._found.node.place, culprit)):
            return stray
        if rows and culprit.rank not in rows:
            culprit = dataclasses.replace(culprit, rank=rows[0])
        elif node and not 0 < len(rows) < self._count and self._all_suspect():
            self._evidence.notes.append("every rank takes this step; the first one is named")
        culprit = self._with_tensor(culprit) if node and reduces(node) else culprit
        return dataclasses.replace(blame, culprit=culprit)

    def _all_suspect(self) -> bool:
        peers = self._wholes.peers[self._index or 0]
        return len(peers) == self._count > 1 and self._wholes.sound.isdisjoint(peers)

    def _with_tensor(self, culprit: Culprit) -> Culprit:
        """A reduction of gradients runs in a hook, whose module says little."""
        pair = self._pairs[0]
        if pair.kind is not Kind.GRADIENT or culprit.module:
            return culprit
        named = tensor_culprit(pair.name)
        return dataclasses.replace(culprit, tensor=named.tensor, module=named.module)

    def _scaled(self, culprit: Culprit) -> Blame | None:
        """The factor by which a result, or else the blamed value, is the reference's."""
        count, pair = self._count, self._pairs[0]
        theirs, ours = (pair.exact(runs.side, runs.exact) for runs in self._evidence.sides)
        for n in (n for n in range(2, count + 1) if count % n == 0):
            for factor, words, mistake in (
                (n, f"{n} times", "sum where they should average"),
                (1 / n, f"1/{n} of", "average where they should sum"),
            ):
                if self._is_multiple(factor) or (
                    theirs.shape == ours.shape
                    and sizes.relative(sizes.distance(ours, theirs * factor), ours) < _SAME_VALUES
                ):
                    cause = f"it is exactly {words} the reference's: the ranks {mistake}"
                    advice = "check the reduction, and that combine= says what each rank returns"
                    return Blame(self._with_tensor(culprit), cause, [advice])
        return None

    def _is_multiple(self, factor: float) -> bool:
        ours = None if self._index is None else self._nodes[self._index].fingerprint
        return ours is not None and any(
            theirs.numel == ours.numel
            and abs(theirs.energy * factor**2 - ours.energy) < _SAME_VALUES * ours.energy
            for theirs in (node.fingerprint for node in self._theirs)
        )

    def _ranks_with_wrong_rows(self) -> list[int]:
        """Where the output was joined from the ranks' rows."""
        pair, trace = self._pairs[0], self._evidence.sides[CANDIDATE].exact
        made = [trace.nodes[index] for index in pair.nodes(CANDIDATE, trace)]
        gap = exact_gap(pair, self._evidence.sides)
        if gap is None or not (made and made[0].op == "aten.cat" and _is_ours(made[0])):
            return []
        parts = gap.split([trace.nodes[parent].shape[0] for parent in made[0].parents])
        theirs = pair.exact(REFERENCE, self._evidence.sides[REFERENCE].exact)
        floor = _SAME_VALUES * sizes.peak(theirs)
        return [rank for rank, part in enumerate(parts) if (part > floor).any()]

    def _stray(self, place: Place, culprit: Culprit) -> Blame | None:
        """Shards cannot be checked alone, but the ops that each rank runs in this module can."""
        here = [i for i, node in enumerate(self._nodes) if _computes_at(node, place)]
        theirs = Counter(_spelling(node) for node in self._theirs if _computes_at(node, place))
        ours = [Counter[object]() for _ in range(self._count)]
        for node in (self._nodes[index] for index in here):
            ours[node.place.rank or 0][_spelling(node)] += 1
        distances = [((own - theirs) + (theirs - own)).total() for own in ours]
        rank, nearest = distances.index(max(distances)), distances.index(min(distances))
        if rank == nearest or (culprit.rank and distances[culprit.rank] > distances[nearest]):
            return None
        if self._index is not None and self._wholes.sound & {*self._wholes.peers[self._index]}:
            return None
        odd = ours[rank] - theirs - ours[nearest]
        for node in (self._nodes[index] for index in here if index not in self._wholes.sound):
            if node.place.rank == rank and _spelling(node) in odd:
                if rank == culprit.rank:
                    return None
                cause = f"rank {rank} runs {_spelled(node)} here, unlike rank {nearest}"
                return Blame(culprit_at(node, self._nodes), f"{cause} and the reference")
        if self._found and self._found.fault is not Fault.REARRANGES and ours[nearest] - ours[rank]:
            cause = f"rank {rank} leaves out a step that rank {nearest} and the reference take"
            return Blame(dataclasses.replace(culprit, rank=rank), cause)
        return None


def _is_ours(node: Node) -> bool:
    """Part of the joining of the ranks' outputs, which no line of the user's program calls."""
    return node.place.phase == "forward" and node.place.source is None and not node.origin.stored


def _computes_at(node: Node, place: Place) -> bool:
    modules = {unwrapped_module(at.module or "") for at in (node.place, place)}
    ordinary = node.origin is Origin.COMPUTED and node.parents and not reduces(node)
    return (
        bool(ordinary) and not node.output and node.place.phase == place.phase and len(modules) < 2
    )


def _spelling(node: Node) -> tuple[object, ...]:
    """Without whole numbers, which are mostly sizes, and differ between shards."""
    return node.op, *(item for item in node.settings if isinstance(item[1], float | str))


def _spelled(node: Node) -> str:
    settings = (f"{k}={v!r}" for k, v in node.settings if isinstance(v, float | str))
    return f"{node.op}({', '.join(settings)})".removesuffix("()")
