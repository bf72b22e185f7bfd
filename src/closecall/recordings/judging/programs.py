"""Are two results the same expression of the same starting values?

Where the values leave doubt, as they do when the weights differ in their last places, the ops can
still settle it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from closecall.align.structure import NodePair, Structure
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Traces
from closecall.judge.location.divergence import LARGEST_EPSILON
from closecall.measure import sizes
from closecall.recordings.judging.starts import LAST_PLACES, Start
from closecall.recordings.records import Recordings
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE


class Likeness(NamedTuple):
    # Other ops, other operands, or scalars that may or may not be the same.
    unlike: bool = False
    # Op and argument of each number or mode that was set otherwise.
    changes: frozenset[tuple[str, str]] = frozenset()
    # The first pair of nodes with such a change.
    first: NodePair | None = None

    @property
    def same(self) -> bool:
        return not (self.unlike or self.changes)


_UNLIKE = Likeness(unlike=True)


class Programs:
    def __init__(self, recordings: Recordings, traces: Traces, starts: list[Start]) -> None:
        self._nodes = traces[REFERENCE].nodes, traces[CANDIDATE].nodes
        self._structure = Structure(*self._nodes)
        self._known = {(s.sides[0].node, s.sides[1].node): Likeness() for s in starts}
        self._starts = {pair[0] for pair in self._known}, {pair[1] for pair in self._known}
        self._versions = [recording.version for recording in recordings]
        self._reads = [
            (read.time, self._nodes[CANDIDATE][read.node].relative_error)
            for read in recordings[CANDIDATE].reads
        ]

    @cached_property
    def same_epsilons(self) -> bool:
        """A changed epsilon is the commonest bug that hides under float32's noise."""
        reference, candidate = (
            [
                (f"{value:.5g}", node.place.module)
                for node in nodes
                if node.place.phase == "forward" and not node.output
                for value in floats_of(node)
                if 0 < value <= LARGEST_EPSILON
            ]
            for nodes in self._nodes
        )
        # One side may call its modules more often, or have other names for them.
        counts = [Counter(value for value, _ in found) for found in (reference, candidate)]
        return set(reference) == set(candidate) or counts[0] == counts[1]

    def likeness(self, reference: int, candidate: int) -> Likeness:
        """Without recursion: the graphs can be thousands of ops deep."""
        pending = [(reference, candidate)]
        while pending:
            if (pair := pending[-1]) in self._known:
                pending.pop()
                continue
            if _hold_the_same(*self._structure.at(pair)) or self._is_unlisted_slice(pair):
                self._known[pair] = Likeness()
                continue
            step = self._structure.operands(pair, self._starts)
            own = Likeness() if step.copied else self._own(pair) if step.same_op else _UNLIKE
            if own.unlike:
                self._known[pair] = own
            elif unknown := [operand for operand in step.pairs if operand not in self._known]:
                pending += unknown
            else:
                self._known[pair] = _together([own, *map(self._known.__getitem__, step.pairs)])
        return self._known[reference, candidate]

    def _is_unlisted_slice(self, pair: NodePair) -> bool:
        """Version 1 has one node for all the batches that were cut from one tensor beforehand."""
        old, nodes = self._versions.index(min(self._versions)), self._structure.at(pair)
        if len(set(self._versions)) == 1 or pair[1 - old] in self._starts[1 - old]:
            return False
        return all(node.origin.stored for node in nodes) and nodes[0].shape == nodes[1].shape

    def _own(self, pair: NodePair) -> Likeness:
        reference, candidate = self._nodes[REFERENCE][pair[0]], self._nodes[CANDIDATE][pair[1]]
        if _outline(reference) != _outline(candidate):
            return _UNLIKE
        if candidate.origin.stored or candidate.origin is Origin.RANDOM:
            held = [(node.bits, node.strides) for node in (reference, candidate)]
            is_start = any(pair[side] in self._starts[side] for side in (REFERENCE, CANDIDATE))
            if is_start or (not candidate.parents and held[0] != held[1]):
                return _UNLIKE
        changes = set()
        for (name, first), (_, second) in zip(reference.settings, candidate.settings, strict=True):
            if (gap := _gap(first, second)) is None:
                return _UNLIKE
            if LAST_PLACES < gap <= self._drift(pair[CANDIDATE]):
                return _UNLIKE
            if gap > LAST_PLACES:
                changes.add((candidate.op, name))
        return Likeness(changes=frozenset(changes), first=pair if changes else None)

    def _drift(self, index: int) -> float:
        """How far a scalar may be off if it was worked out from numbers that Python read."""
        if self._nodes[CANDIDATE][index].place.phase == "update":
            return 0.0
        errors = (error for time, error in self._reads if time <= index and error < math.inf)
        return IMPRECISE * max(errors, default=0.0)


def floats_of(node: Node) -> Iterator[float]:
    for _, setting in node.settings:
        parts = setting if isinstance(setting, tuple) else (setting,)
        yield from (part for part in parts if isinstance(part, float) and math.isfinite(part))


def _hold_the_same(reference: Node, candidate: Node) -> bool:
    """Data that was never rounded is the same, whether a loader made it or it was there before."""
    both = reference, candidate
    if any(
        n.error or not (n.origin.stored or n.origin in (Origin.VIEW, Origin.MOVED)) for n in both
    ):
        return False
    same = len({(node.bits, node.shape, node.strides) for node in both}) == 1
    return same and bool(reference.bits) and math.isclose(reference.ordering, candidate.ordering)


def _outline(node: Node) -> object:
    names = [name for name, _ in node.settings]
    # Casts to integers and to 8-bit floats are part of the maths.
    dtype = None if node.roundoff or node.origin.stored else node.dtype
    return node.output, node.shape, dtype, names


def _gap(reference: object, candidate: object) -> float | None:
    """None where two spellings may mean the same: `dim=-1` and `dim=1`, or two depths of mask."""
    if repr(reference) == repr(candidate) or reference == candidate:
        return 0.0
    if isinstance(reference, str) and isinstance(candidate, str):
        return math.inf
    if (
        isinstance(reference, tuple)
        and isinstance(candidate, tuple)
        and len(reference) == len(candidate)
    ):
        gaps = list(map(_gap, reference, candidate))
        return None if None in gaps else max(gap or 0.0 for gap in gaps)
    if not (isinstance(reference, float) and isinstance(candidate, float)):
        return None
    if not min(abs(reference), abs(candidate)) < sizes.SENTINEL or math.isnan(
        reference - candidate
    ):
        return None
    return abs(reference - candidate) / min(max(abs(reference), abs(candidate)), sizes.SENTINEL)


def _together(parts: list[Likeness]) -> Likeness:
    firsts = [part.first for part in parts if part.first]
    return Likeness(
        any(part.unlike for part in parts),
        frozenset().union(*(part.changes for part in parts)),
        min(firsts, key=lambda pair: pair[CANDIDATE], default=None),
    )
