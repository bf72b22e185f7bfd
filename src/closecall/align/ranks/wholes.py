"""For location: a rank's value matches if, with the other ranks' values, it makes a right one."""

import dataclasses
from collections.abc import Iterator

from closecall.align.ranks.terms import Term, Terms
from closecall.align.values import Graph, Matching, vanishes
from closecall.types.graph import Fingerprint, Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.ranks import REDUCTION, steps_of

SCALINGS = ("aten.mul", "aten.mul_", "aten.div", "aten.div_")
# FSDP copies gradients into one buffer with this.
_PACKS = "aten._chunk_cat"


def as_wholes(nodes: list[Node], other: list[Node], roundoff: float) -> list[Node]:
    """The same graph, where each sound shard or term has the measurements of its whole."""
    distributed = bool(nodes) and nodes[0].place.rank is not None
    return Wholes(nodes, other, roundoff).nodes if distributed else nodes


def reduction(node: Node) -> object:
    """How the node reduces over ranks, such as "sum"; None if it does not."""
    return dict(node.settings).get(REDUCTION)


class Wholes:
    def __init__(self, nodes: list[Node], other: list[Node], roundoff: float) -> None:
        self.nodes = list(nodes)
        # Nodes that, added up over the ranks, make a value of the other side.
        self.terms: dict[int, Term] = {}
        self.own, self.other = nodes, Graph(other, roundoff)
        self.count = 1 + max(node.place.rank or 0 for node in nodes)
        self.sound = set(Matching(Graph(nodes, roundoff), self.other).partners)
        steps: dict[object, list[int]] = {}
        for index, step in enumerate(steps_of(nodes)):
            steps.setdefault(step, []).append(index)
        # For each node, those of the same step on all ranks.
        self.peers = {index: group for group in steps.values() for index in group}
        groups = [group for group in steps.values() if len(self._distinct(group)) > 1]
        # Behind a wrong reduction of gradients, a factor is that reduction's doing.
        self._after_wrong_reduction: set[int] = set()
        self._match_shards([group for group in groups if not self.sound.issuperset(group)])
        finder = Terms(other)
        for group in groups:
            term = finder.find(self._distinct(group)) if self.sound.isdisjoint(group) else None
            if term and (term.divisor == 1 or self._after_wrong_reduction.isdisjoint(group)):
                self.terms |= dict.fromkeys(group, term)
        # Nodes that go into a reduction over the ranks, and are only added or packed on the way.
        self.reduced = self._reduced()
        self._pass_on()

    def _distinct(self, group: list[int]) -> list[Node]:
        """Replicas count once."""
        nodes = (self.own[index] for index in group)
        return list({(node.fingerprint, node.ordering): node for node in nodes}.values())

    def _match_shards(self, groups: list[list[int]]) -> None:
        late = self._after_the_last_reduction()
        trials = [
            (group, whole)
            for group in groups
            for whole in self._joined(group, scaled=group[0] not in late)
        ]
        graph = Graph([whole for _, whole in trials], self.other.roundoff)
        matches: dict[int, tuple[Node, bool]] = {}
        for trial, partners in Matching(graph, self.other).partners.items():
            group, whole = trials[trial]
            equal = self.other.nodes[partners[0]]
            # Scaled values have other bits for no reason that is worth naming.
            bits, scaled = whole.bits or equal.bits, not whole.bits
            like = dataclasses.replace(equal if len(partners) == 1 else whole, bits=bits)
            matches.update({index: (like, scaled) for index in group if index not in matches})
        for index, node in enumerate(self.own):
            behind = not self._after_wrong_reduction.isdisjoint(node.parents)
            if index in matches and not (behind and matches[index][1]):
                self._stand_for(index, matches[index][0])
            if index not in self.sound and (behind or _reduces_gradients(node)):
                self._after_wrong_reduction.add(index)

    def _joined(self, group: list[int], *, scaled: bool) -> Iterator[Node]:
        """A loss over one rank's rows has gradients that are some whole times too large."""
        parts = self._distinct(group)
        sums = zip(*(part.fingerprint for part in parts), strict=True)
        numel, total, magnitude, energy, extremes = map(sum, sums)
        scaled &= parts[0].place.phase == "backward"
        for k in range(1, self.count + 1) if scaled else (1,):
            if self.count % k == 0:
                yield dataclasses.replace(
                    parts[0],
                    origin=Origin.CONSTANT,
                    parents=(),
                    fingerprint=Fingerprint(
                        numel, total / k, magnitude / k, energy / k**2, extremes
                    ),
                    bits=sum(part.bits for part in parts) % 2**64 if k == 1 else 0,
                )

    def _after_the_last_reduction(self) -> set[int]:
        """There a gradient that is too large is the fault: no average is left to come."""
        after, before = set[int](), set[int]()
        for index, node in enumerate(self.own):
            if _reduces_gradients(node) or after & {*node.parents}:
                after.add(index)
        for index, node in reversed(list(enumerate(self.own))):
            if reduction(node) or index in before:
                before.update(node.parents)
        return after - before

    def _reduced(self) -> set[int]:
        found: set[int] = set()
        for index, node in reversed(list(enumerate(self.own))):
            if reduction(node) or (index in found and (index in self.terms or self._packs(index))):
                found.update(node.parents)
            elif index in found and node.partial and node.overwrites is not None:
                found.add(node.overwrites)
        return found

    def _packs(self, index: int) -> bool:
        """It copies values into a buffer, or divides them by a number of ranks."""
        node = self.own[index]
        if node.op not in SCALINGS or node.origin is Origin.VIEW:
            return node.origin in (Origin.VIEW, Origin.MOVED) or node.op == _PACKS
        factor = dict(node.settings).get("other")
        shares = {share for n in range(2, self.count + 1) for share in (n, 1 / n)}
        return len(self.peers[index]) == self.count and factor in shares

    def _pass_on(self) -> None:
        """What leaves sound values as they are, or takes them to a reduction, is sound too."""
        # Sound writes into a buffer whose other parts are not.
        partly_wrong: set[int] = set()
        for index, node in enumerate(self.own):
            read = [p for p in node.parents if not (node.partial and p == node.overwrites)]
            if index not in self.sound and (whole := self._whole_behind(index, read, partly_wrong)):
                self._stand_for(index, whole)
            earlier = node.overwrites if node.partial else None
            if earlier is not None and not self._is_blank(earlier):
                partly_wrong |= (
                    {index} if earlier in partly_wrong or earlier not in self.sound else set()
                )

    def _whole_behind(self, index: int, read: list[int], partly_wrong: set[int]) -> Node | None:
        node = self.own[index]
        sound = [parent for parent in read if parent in self.sound]
        if how := reduction(node):
            term = self.term_reduced_by(index)
            right = how in ("sum", "avg") and sound == read and not self.excess(index)
            return dataclasses.replace(term.whole, bits=node.bits) if term and right else None
        if same := [parent for parent in sound if _same_sums(self.own[parent], node)]:
            return self.nodes[same[0]]
        if index in self.reduced and (term := self.terms.get(index)):
            return None if term.repeated else dataclasses.replace(term.whole, bits=node.bits)
        if index in self.reduced and vanishes(node) and sound == read != []:
            # It is zero in theory, so its terms have no sums to match.
            return self.nodes[sound[0]]
        # DTensor divides a bias among the terms of a sum.
        weight = node.op in SCALINGS and node.place.phase == "forward" and not node.from_input
        if sound and (weight or index in self.reduced) and self._packs(index):
            clean = all(self._is_blank(p) for p in read if p in partly_wrong or p not in self.sound)
            return self.nodes[sound[0]] if clean else None
        return None

    def term_reduced_by(self, index: int) -> Term | None:
        return self.terms.get(next(iter(self.own[index].parents), -1))

    def sums_replicas(self, index: int) -> bool:
        given = list(self.own[index].parents)
        whole = all(p in self.sound and _same_sums(self.nodes[p], self.own[p]) for p in given)
        alike = len(given) > 1 and len(self._distinct(given)) == 1
        return reduction(self.own[index]) == "sum" and whole and alike

    def excess(self, index: int) -> float | None:
        """How many times too large a reduction of terms is. None if it is right, or unknown."""
        term, how = self.term_reduced_by(index), reduction(self.own[index])
        if term is None or how not in ("sum", "avg"):
            return None
        count = len(self._distinct(self.peers[self.own[index].parents[0]]))
        factor = term.divisor / (count if how == "avg" else 1)
        return None if factor == 1 else factor

    def _is_blank(self, index: int) -> bool:
        """A buffer that nothing has written yet, or a factor."""
        node = self.own[index]
        while node.origin is Origin.VIEW:
            node = self.own[node.parents[0]]
        return not (node.parents or node.live)

    def _stand_for(self, index: int, whole: Node) -> None:
        self.sound.add(index)
        self.nodes[index] = dataclasses.replace(
            self.own[index],
            shape=whole.shape,
            strides=whole.strides,
            fingerprint=whole.fingerprint,
            ordering=whole.ordering,
            bits=whole.bits,
            sample=b"",
            error=self.own[index].relative_error * whole.scale,
        )


def _reduces_gradients(node: Node) -> bool:
    return bool(reduction(node)) and node.place.phase == "backward"


def _same_sums(first: Node, second: Node) -> bool:
    """Another memory order changes the last places of a sum."""
    pairs = zip(first.fingerprint, second.fingerprint, strict=True)
    return all(
        abs(a - b) <= EQUAL_IN_FLOAT64 * max(abs(a), first.fingerprint.energy**0.5)
        for a, b in pairs
    )
