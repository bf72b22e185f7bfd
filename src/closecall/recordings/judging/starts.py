"""Did both runs start from the same inputs, weights and random draws?"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from closecall.align.names import Names, pair_by_name
from closecall.judge.exact import SAME_MATHS
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.records import Recording, Recordings, Role, Source, Value
from closecall.types.graph import Node
from closecall.types.precision import FLOAT32, FLOAT64, ONE_SEED_ROUNDOFFS, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE

LAST_PLACES = ONE_SEED_ROUNDOFFS * FLOAT32.roundoff
# A few numbers may be small beside the range that they were drawn from, or have been computed.
_BY_LUCK = 8
# Only so many tensors of the same shape are tried for each that has no namesake.
_TRIED = 8


class Kinship(Enum):
    SAME = auto()
    # Apart in the last places, or one is the other cast to a narrower dtype.
    NEAR = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Start:
    sides: tuple[Source, Source]
    kinship: Kinship
    gap: float
    # They are known to stand for the same thing, whatever their values.
    namesakes: bool = False


def rank_pairs(recordings: Recordings) -> list[tuple[int, int]]:
    """Which ranks are compared. A single process is compared with each rank of the other side."""
    theirs, ours = (recording.rank.world_size for recording in recordings)
    return [(rank % theirs, rank % ours) for rank in range(max(theirs, ours))]


def pair_sources(recordings: Recordings, names: Names | None) -> list[Start]:
    return [
        start
        for ranks in rank_pairs(recordings)
        for start in _Pairer(recordings, ranks).pair(names)
    ]


class _Pairer:
    def __init__(self, recordings: Recordings, ranks: tuple[int, int]) -> None:
        self._recordings = recordings
        self._free = [
            {source.name: source for source in recording.sources if source.rank == rank}
            for recording, rank in zip(recordings, ranks, strict=True)
        ]
        self._starts: list[Start] = []

    def pair(self, names: Names | None) -> list[Start]:
        weights = [self._names(side, Role.WEIGHT) for side in (REFERENCE, CANDIDATE)]
        by_name = [
            (theirs, ours) for ours, theirs in pair_by_name(weights[0], weights[1], names).items()
        ]
        # Where the names do not all line up, a shared one may be chance, or a folded layer.
        trusted = names is not None or len(by_name) == len(weights[0]) == len(weights[1])
        shared = set(self._names(CANDIDATE, Role.INPUT))
        inputs = [(name, name) for name in self._names(REFERENCE, Role.INPUT) if name in shared]
        self._try(by_name, unequal=trusted, namesakes=True)
        self._try(inputs)
        self._by_value(lambda value: (value.shape, value.digest))
        self._by_value(lambda value: value.shape)
        self._try(by_name, unequal=True)
        self._try(inputs, unequal=True, namesakes=True)
        for role in Role:
            left = [self._names(side, role) for side in (REFERENCE, CANDIDATE)]
            theirs, ours = ([self._look(s, n) for n in left[s]] for s in (REFERENCE, CANDIDATE))
            if theirs == ours:
                self._try(zip(*left, strict=True), unequal=True, namesakes=role is Role.DRAW)
        return self._starts

    def _names(self, side: int, role: Role) -> list[str]:
        return [name for name, source in self._free[side].items() if source.role is role]

    def _look(self, side: int, name: str) -> object:
        source = self._free[side][name]
        node = self._recordings[side].nodes[source.node]
        return source.value.shape, (node.op, node.settings) if source.role is Role.DRAW else None

    def _by_value(self, key: Callable[[Value], object]) -> None:
        shelves: dict[object, dict[str, None]] = {}
        for name, source in self._free[CANDIDATE].items():
            shelves.setdefault(key(source.value), {})[name] = None
        for name, source in list(self._free[REFERENCE].items()):
            shelf = shelves.get(key(source.value), {})
            self._try((name, other) for other in itertools.islice(shelf, _TRIED))
            if name not in self._free[REFERENCE]:
                del shelf[self._starts[-1].sides[CANDIDATE].name]

    def _try(
        self, pairs: Iterable[tuple[str, str]], *, unequal: bool = False, namesakes: bool = False
    ) -> None:
        for name, other in pairs:
            if name in self._free[REFERENCE] and other in self._free[CANDIDATE]:
                sides = self._free[REFERENCE][name], self._free[CANDIDATE][other]
                kinship, gap = _kinship(self._recordings, sides)
                if unequal or kinship is not Kinship.OTHER:
                    self._starts.append(Start(sides, kinship, gap, namesakes))
                    del self._free[REFERENCE][name], self._free[CANDIDATE][other]


def _kinship(recordings: Recordings, sides: tuple[Source, Source]) -> tuple[Kinship, float]:
    theirs, ours = (source.value for source in sides)
    if theirs.shape == ours.shape:
        gap = values.relative_gap(theirs, ours)
    else:
        gap = _gap_of_parts(*(_parts(r, s) for r, s in zip(recordings, sides, strict=True)))
    if gap <= SAME_MATHS * FLOAT64.roundoff:
        return Kinship.SAME, 0.0
    if not (values.holds_floats(theirs) and values.holds_floats(ours)):
        return Kinship.OTHER, gap
    numel = max(math.prod(theirs.shape), 1)
    made = any(r.nodes[s.node].parents for r, s in zip(recordings, sides, strict=True))
    lucky = made or (numel < sizes.STEADY_FROM and sides[REFERENCE].role is not Role.CONSTANT)
    allowed = LAST_PLACES * (_BY_LUCK if lucky else 1)
    coarse = max(precision_of(theirs.dtype).roundoff, precision_of(ours.dtype).roundoff)
    if theirs.dtype != ours.dtype:
        allowed += coarse
    elif coarse > FLOAT32.roundoff and not _too_many_differ(theirs, ours):
        # Cast to half precision, last places of float32 move a few elements by a whole place.
        allowed += 4 * coarse * math.sqrt(min(1, 1 / numel + LAST_PLACES / coarse / 4))
    return Kinship.NEAR if gap <= allowed else Kinship.OTHER, gap


def _too_many_differ(theirs: Value, ours: Value) -> bool:
    """In a small tensor even one moved element is rare."""
    if theirs.whole is None or ours.whole is None or theirs.shape != ours.shape:
        return False
    differing = int((theirs.whole.real != ours.whole.real).sum())
    return differing > (theirs.whole.real.numel() >= sizes.STEADY_FROM)


def _parts(recording: Recording, source: Source) -> list[Node]:
    return [recording.nodes[s.node] for s in recording.sources if s.name == source.name]


def _gap_of_parts(theirs: list[Node], ours: list[Node]) -> float:
    """Ranks share out a batch or a weight. Their sums add up, in whatever order they did that."""
    first, second = (
        [math.fsum(sums) for sums in zip(*(node.fingerprint for node in nodes), strict=True)]
        for nodes in (theirs, ours)
    )
    numel, total, magnitude, energy, _ = first
    if len(theirs) == len(ours) or numel != second[0]:
        return math.inf
    units = magnitude, magnitude, energy
    gaps = (abs(a - b) for a, b in zip((total, magnitude, energy), second[1:4], strict=True))
    return max(map(sizes.ratio, gaps, units))
