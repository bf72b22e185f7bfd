"""Marks the values whose recorded shadow is not exact, so that a gap in them may be no bug."""

from collections.abc import Collection
from enum import Flag, auto

from closecall.align.results import Pair
from closecall.align.values import ancestors
from closecall.judge.constants import Loose
from closecall.judge.evidence import Evidence
from closecall.judge.location.suspects import Suspects
from closecall.recordings.judging.programs import floats_of
from closecall.recordings.judging.starts import Start
from closecall.recordings.records import Recordings, Role
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind

# A harmless rewrite leaves unmatched values in one module. Those in two modules show a fault.
_MODULES_TO_CONVICT = 2
# A flip on a value whose error is more roundoffs than this comes from lost digits, not a near-tie.
_NEAR_TIE = 400


class Doubt(Flag):
    NONE = 0
    # A near-tie went the real run's way, or a decision sits on an exact tie.
    FLIP = auto()
    # Inputs, weights or draws that differ in their last places.
    NEAR = auto()
    # A decision on such values, which can fall otherwise without being a flip on either side.
    JUMP = auto()
    # Constants that only one side has, and scalars that Python worked out from real values.
    LOOSE = auto()
    # Code without a shadow.
    UNSHADOWED = auto()


class Doubts:
    def __init__(
        self, recordings: Recordings, evidence: Evidence, starts: list[Start], *, regrouped: bool
    ) -> None:
        """`regrouped`: the sides cut their data in different ways, so it need not pair."""
        self._recordings, self._evidence = recordings, evidence
        self._nodes = [runs.nodes for runs in evidence.sides]
        self._matchings = [evidence.alignment.by_value(side) for side in (REFERENCE, CANDIDATE)]
        alone, self._scalars = zip(*evidence.loose, strict=True)
        self._marks: list[list[Doubt]] = []
        loose = []
        for side, nodes in enumerate(self._nodes):
            paired = {start.sides[side].node for start in starts if not start.differs}
            paired |= {
                s.node for s in recordings[side].sources if regrouped and s.role is not Role.WEIGHT
            }
            near = {start.sides[side].node for start in starts if start.near}
            stored = {
                index
                for index, node in enumerate(nodes)
                if node.origin is Origin.INPUT or (node.origin.stored and node.bits in alone[side])
                if not _is_round(node)
                if index not in paired
            }
            self._marks.append(self._mark(side, near, stored))
            bits = frozenset(nodes[index].bits for index in near | stored)
            loose.append(Loose(bits, self._scalars[side]))
        self.loose = loose[REFERENCE], loose[CANDIDATE]

    def behind(self, pair: Pair) -> Doubt:
        found = Doubt.NONE
        for runs, marks in zip(self._evidence.sides, self._marks, strict=True):
            for index in pair.nodes(runs.side, runs.exact):
                found |= marks[index]
        return found

    def flipped_share(self, pair: Pair) -> float:
        """Of the elements at the decisions upstream, the share at which a shadow was pinned."""
        return max(self._share(pair, side, r.flipped) for side, r in enumerate(self._recordings))

    def diverged_share(self, pair: Pair) -> float:
        """Likewise where the candidate's shadow stayed exact, so that the flips count as error."""
        nodes, limit = self._nodes[CANDIDATE], self._evidence.sides[CANDIDATE].precision.roundoff
        near_ties = [
            index
            for index in self._recordings[CANDIDATE].diverged
            if all(
                nodes[p].relative_error <= _NEAR_TIE * limit
                for p in nodes[index].parents
                if nodes[p].flips
            )
        ]
        return self._share(pair, CANDIDATE, near_ties)

    def _share(self, pair: Pair, side: int, decisions: Collection[int]) -> float:
        if not decisions:
            return 0.0
        nodes, diverged = self._nodes[side], self._recordings[side].diverged
        upstream = ancestors(nodes, pair.nodes(side, self._evidence.sides[side].exact))
        return sum(
            (diverged.get(index) or max((nodes[p].flips for p in nodes[index].parents), default=0))
            / max(nodes[index].fingerprint.numel, 1)
            for index in upstream.intersection(decisions)
        )

    def first_flip(self) -> tuple[int, int] | None:
        """The side, and its node."""
        for side in (CANDIDATE, REFERENCE):
            for index in sorted(self._recordings[side].flipped):
                if Doubt.FLIP in self._marks[side][index]:
                    return side, index
        return None

    def differ_before_them(self, pairs: list[Pair]) -> bool:
        """Whether the two sides differ already where nothing is in doubt."""
        places = []
        for runs, marks in zip(self._evidence.sides, self._marks, strict=True):
            backward = all(pair.kind is Kind.GRADIENT for pair in pairs)
            results = [[index for pair in pairs for index in pair.nodes(runs.side, runs.exact)]]
            cotangents = runs.exact.cotangents if backward else ()
            suspects = Suspects(self._matchings[runs.side], results, cotangents)
            sure = (runs.nodes[index] for index in suspects.active if not marks[index])
            places.append(
                {(n.place.module, n.op, n.shape) for n in sure if n.origin is Origin.COMPUTED}
            )
        return len({module for module, _, _ in places[0] & places[1]}) >= _MODULES_TO_CONVICT

    def _mark(self, side: int, near: set[int], stored: set[int]) -> list[Doubt]:
        recording, nodes = self._recordings[side], self._nodes[side]
        shared = {_decision(self._nodes[1 - side], i) for i in self._recordings[1 - side].flipped}
        # Version 1 followed the real run at near-ties where later versions stay exact.
        shared = shared if len({r.version for r in self._recordings}) == 1 else set()
        flipped = {i for i in recording.flipped if _decision(nodes, i) not in shared}
        trusted = {value for node in self._nodes[1 - side] for value in floats_of(node)}
        unshadowed, partners = self._evidence.sides[side].unshadowed, self._matchings[side].partners
        reads: dict[int, list[int]] = {}
        for read in recording.reads:
            reads.setdefault(read.time, []).append(read.node)
        marks: list[Doubt] = []
        # What Python has read can reach any later op, through a scalar or a branch.
        branched = rounded = False
        for index, node in enumerate(nodes):
            for earlier in reads.get(index, ()):
                branched |= Doubt.FLIP in marks[earlier] and earlier not in partners
                rounded |= bool(nodes[earlier].error or marks[earlier])
            mark = Doubt.NONE
            for parent in node.parents:
                mark |= marks[parent]
            if index in flipped or (branched and index not in partners):
                mark |= Doubt.FLIP
            if index in recording.jumps and mark:
                mark |= Doubt.JUMP
            if index in stored or any(
                value in self._scalars[side] or (rounded and value not in trusted)
                for value in floats_of(node)
            ):
                mark |= Doubt.LOOSE
            if not rounded:
                trusted.update(floats_of(node))
            if unshadowed[index]:
                mark |= Doubt.UNSHADOWED
            if index in near:
                mark |= Doubt.NEAR
            if index in partners and node.roundoff and node.fingerprint.energy:
                mark &= ~Doubt.LOOSE
            marks.append(mark)
        return marks


def _decision(nodes: list[Node], index: int) -> object:
    """From the same real values, both sides decide alike, and their shadows follow alike."""
    node = nodes[index]
    return node.op, node.output, tuple(nodes[parent].bits for parent in node.parents)


def _is_round(node: Node) -> bool:
    """Masks and counts were never rounded."""
    return node.fingerprint.magnitude.is_integer() and node.fingerprint.energy.is_integer()
