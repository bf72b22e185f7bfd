"""Are two results the same expression of the same starting values?

Where the values leave doubt, as they do when the weights differ in their last places, the ops can
still settle it.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from closecall.judge.accuracy import IMPRECISE
from closecall.judge.asks import Traces
from closecall.judge.location.divergence import LARGEST_EPSILON
from closecall.measure import sizes
from closecall.recordings.judging.starts import LAST_PLACES, Start
from closecall.recordings.records import Recordings
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE

# These change no exact value. Other dtypes and devices put them in other places.
_COPIES = ("aten._to_copy", "aten.clone", "aten.detach", "aten.alias", "aten.lift_fresh")

Nodes = tuple[int, int]


class Likeness(NamedTuple):
    # Other ops, other operands, or scalars that may or may not be the same.
    unlike: bool = False
    # Op and argument of each number or mode that was set otherwise.
    changes: frozenset[tuple[str, str]] = frozenset()
    # The first pair of nodes with such a change.
    first: Nodes | None = None

    @property
    def same(self) -> bool:
        return not (self.unlike or self.changes)


_UNLIKE = Likeness(unlike=True)


class Programs:
    def __init__(self, recordings: Recordings, traces: Traces, starts: list[Start]) -> None:
        self._nodes = traces[REFERENCE].nodes, traces[CANDIDATE].nodes
        self._known = {(s.sides[0].node, s.sides[1].node): Likeness() for s in starts}
        self._starts = [{pair[side] for pair in self._known} for side in (REFERENCE, CANDIDATE)]
        self._reads = [
            (read.time, self._nodes[CANDIDATE][read.node].relative_error)
            for read in recordings[CANDIDATE].reads
        ]

    @cached_property
    def same_epsilons(self) -> bool:
        """A changed epsilon is the commonest bug that hides under float32's noise."""
        theirs, ours = (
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
        counts = [Counter(value for value, _ in found) for found in (theirs, ours)]
        return set(theirs) == set(ours) or counts[0] == counts[1]

    def likeness(self, theirs: int, ours: int) -> Likeness:
        """Walks both graphs in step, without recursion: they can be thousands of ops deep."""
        top = self._behind_copies(theirs, ours)
        pending = [top]
        while pending:
            if (pair := pending[-1]) in self._known:
                pending.pop()
            elif (own := self._own(pair)).unlike:
                self._known[pair] = own
            else:
                parents = (self._nodes[side][pair[side]].parents for side in (REFERENCE, CANDIDATE))
                operands = [self._behind_copies(*both) for both in zip(*parents, strict=True)]
                if unknown := [operand for operand in operands if operand not in self._known]:
                    pending += unknown
                else:
                    self._known[pair] = _together([own, *map(self._known.__getitem__, operands)])
        return self._known[top]

    def _behind_copies(self, theirs: int, ours: int) -> Nodes:
        def source(side: int, index: int) -> int:
            nodes = self._nodes[side]
            while index not in self._starts[side] and nodes[index].op in _COPIES:
                parents = nodes[index].parents
                if len(parents) != 1 or bool(nodes[index].roundoff) != bool(
                    nodes[parents[0]].roundoff
                ):
                    break
                index = parents[0]
            return index

        return source(REFERENCE, theirs), source(CANDIDATE, ours)

    def _own(self, pair: Nodes) -> Likeness:
        theirs, ours = self._nodes[REFERENCE][pair[0]], self._nodes[CANDIDATE][pair[1]]
        if _outline(theirs) != _outline(ours):
            return _UNLIKE
        if ours.origin.stored or ours.origin is Origin.RANDOM:
            held = [(node.bits, node.strides) for node in (theirs, ours)]
            is_start = any(pair[side] in self._starts[side] for side in (REFERENCE, CANDIDATE))
            if is_start or (not ours.parents and held[0] != held[1]):
                return _UNLIKE
        changes = set()
        for (name, its), (_, mine) in zip(theirs.settings, ours.settings, strict=True):
            if (gap := _gap(its, mine)) is None:
                return _UNLIKE
            if LAST_PLACES < gap <= self._drift(pair[CANDIDATE]):
                return _UNLIKE
            if gap > LAST_PLACES:
                changes.add((ours.op, name))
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


def _outline(node: Node) -> object:
    names = [name for name, _ in node.settings]
    # Casts to integers and to 8-bit floats are part of the maths.
    dtype = None if node.roundoff or node.origin.stored else node.dtype
    return node.op, node.output, node.shape, dtype, len(node.parents), names


def _gap(theirs: object, ours: object) -> float | None:
    """None where two spellings may mean the same: `dim=-1` and `dim=1`, or two depths of mask."""
    if repr(theirs) == repr(ours) or theirs == ours:
        return 0.0
    if isinstance(theirs, str) and isinstance(ours, str):
        return math.inf
    if isinstance(theirs, tuple) and isinstance(ours, tuple) and len(theirs) == len(ours):
        gaps = list(map(_gap, theirs, ours))
        return None if None in gaps else max(gap or 0.0 for gap in gaps)
    if not (isinstance(theirs, float) and isinstance(ours, float)):
        return None
    if not min(abs(theirs), abs(ours)) < sizes.SENTINEL or math.isnan(theirs - ours):
        return None
    return abs(theirs - ours) / min(max(abs(theirs), abs(ours)), sizes.SENTINEL)


def _together(parts: list[Likeness]) -> Likeness:
    firsts = [part.first for part in parts if part.first]
    return Likeness(
        any(part.unlike for part in parts),
        frozenset().union(*(part.changes for part in parts)),
        min(firsts, key=lambda pair: pair[CANDIDATE], default=None),
    )
