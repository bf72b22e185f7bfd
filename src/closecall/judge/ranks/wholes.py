"""For location: a rank's value matches if, with the other ranks' values, it makes a right one."""

import dataclasses
from collections.abc import Iterator

from closecall.judge.matching import Graph, Matching
from closecall.judge.ranks.terms import SAME_SUM, Term, Terms
from closecall.model.graph import Fingerprint, Node, Origin
from closecall.model.ranks import REDUCTION, steps_of

_SCALINGS = ("aten.mul", "aten.mul_", "aten.div", "aten.div_")


def as_wholes(nodes: list[Node], theirs: list[Node], roundoff: float) -> list[Node]:
    """The same graph, where each sound shard or term has the measurements of its whole."""
    distributed = bool(nodes) and nodes[0].place.rank is not None
    return Wholes(nodes, theirs, roundoff).nodes if distributed else nodes


def reduces(node: Node) -> bool:
    return any(name == REDUCTION for name, _ in node.settings)


class Wholes:
    def __init__(self, nodes: list[Node], theirs: list[Node], roundoff: float) -> None:
        self.nodes = list(nodes)
        # Nodes that, added up over the ranks, make a value of the other side.
        self.terms: dict[int, Term] = {}
        self._own, self._theirs = nodes, Graph(theirs, roundoff)
        self._count = 1 + max(node.place.rank or 0 for node in nodes)
        self.sound = set(Matching(Graph(nodes, roundoff), self._theirs).partners)
        steps: dict[object, list[int]] = {}
        for index, step in enumerate(steps_of(nodes)):
            steps.setdefault(step, []).append(index)
        # For each node, those of the same step on all ranks.
        self.peers = {index: group for group in steps.values() for index in group}
        groups = [group for group in steps.values() if len(self._distinct(group)) > 1]
        self._match_shards([group for group in groups if not self.sound.issuperset(group)])
        finder = Terms(theirs)
        for group in groups:
            if self.sound.isdisjoint(group) and (term := finder.find(self._distinct(group))):
                self.terms |= dict.fromkeys(group, term)
        # Nodes that go into a reduction over the ranks, and are only added or packed on the way.
        self.reduced = self._reduced()
        self._pass_on()

    def _distinct(self, group: list[int]) -> list[Node]:
        """Replicas count once."""
        nodes = (self._own[index] for index in group)
        return list({(node.fingerprint, node.ordering): node for node in nodes}.values())

    def _match_shards(self, groups: list[list[int]]) -> None:
        late = self._after_the_last_reduction()
        trials = [
            (group, whole)
            for group in groups
            for whole in self._joined(group, scaled=group[0] not in late)
        ]
        graph = Graph([whole for _, whole in trials], self._theirs.roundoff)
        for trial, partners in Matching(graph, self._theirs).partners.items():
            group, whole = trials[trial]
            twin = self._theirs.nodes[partners[0]]
            like = dataclasses.replace(twin, bits=whole.bits) if len(partners) == 1 else whole
            for index in group:
                self._stand_for(index, like)

    def _joined(self, group: list[int], *, scaled: bool) -> Iterator[Node]:
        """A loss over a rank's share of the batch has gradients that are a whole number too large."""
        parts = self._distinct(group)
        sums = zip(*(part.fingerprint for part in parts), strict=True)
        numel, total, magnitude, energy, extremes = map(sum, sums)
        scaled &= parts[0].place.phase == "backward"
        for k in range(1, self._count + 1) if scaled else (1,):
            if self._count % k == 0:
                yield dataclasses.replace(
                    parts[0],
                    origin=Origin.CONSTANT,
                    parents=(),
                    fingerprint=Fingerprint(
                        numel, total / k, magnitude / k, energy / k**2, extremes
                    ),
                    bits=sum(part.bits for part in parts) % 2**64,
                )

    def _after_the_last_reduction(self) -> set[int]:
        """There a gradient that is too large is the fault: no average is left to come."""
        after, before = set[int](), set[int]()
        for index, node in enumerate(self._own):
            if (reduces(node) and node.place.phase == "backward") or after & {*node.parents}:
                after.add(index)
        for index, node in reversed(list(enumerate(self._own))):
            if reduces(node) or index in before:
                before.update(node.parents)
        return after - before

    def _reduced(self) -> set[int]:
        found: set[int] = set()
        for index, node in reversed(list(enumerate(self._own))):
            if reduces(node) or (index in found and (index in self.terms or self._packs(index))):
                found.update(node.parents)
        return found

    def _packs(self, index: int) -> bool:
        """It copies values into a buffer, or divides them by a number of ranks."""
        node = self._own[index]
        if node.op not in _SCALINGS:
            return node.origin in (Origin.VIEW, Origin.MOVED)
        factor = dict(node.settings).get("other")
        if factor is None:
            single = (self._own[p].fingerprint for p in node.parents[1:2])
            factor = next((scalar.total for scalar in single if scalar.numel == 1), None)
        shares = {share for n in range(2, self._count + 1) for share in (n, 1 / n)}
        return len(self.peers[index]) == self._count and factor in shares

    def _pass_on(self) -> None:
        """What leaves sound values as they are, or takes them to a reduction, is sound too."""
        for index, node in enumerate(self._own):
            if index in self.sound:
                continue
            sound = [parent for parent in node.parents if parent in self.sound]
            same = [p for p in sound if _same_sums(self._own[p], node)]
            term = self.terms.get(index)
            if same and not reduces(node):
                self._stand_for(index, self.nodes[same[0]])
            elif index in self.reduced and term and not term.repeated:
                self._stand_for(index, term.whole)
            elif index in self.reduced and sound and self._packs(index):
                if all(parent in self.sound or self._is_blank(parent) for parent in node.parents):
                    self._stand_for(index, self.nodes[sound[0]])

    def _is_blank(self, index: int) -> bool:
        """A buffer that nothing has written yet, or a factor."""
        node = self._own[index]
        while node.origin is Origin.VIEW:
            node = self._own[node.parents[0]]
        return not (node.parents or node.live)

    def _stand_for(self, index: int, whole: Node) -> None:
        self.sound.add(index)
        self.nodes[index] = dataclasses.replace(
            self._own[index],
            shape=whole.shape,
            strides=whole.strides,
            fingerprint=whole.fingerprint,
            ordering=whole.ordering,
            bits=whole.bits,
            error=self._own[index].relative_error * whole.scale,
        )


def _same_sums(first: Node, second: Node) -> bool:
    """Another memory order changes the last places of a sum."""
    pairs = zip(first.fingerprint, second.fingerprint, strict=True)
    return all(
        abs(a - b) <= SAME_SUM * max(abs(a), first.fingerprint.energy**0.5) for a, b in pairs
    )
