"""Did both runs start from the same inputs, weights and random draws?"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from closecall.align.names import Names, pair_by_name
from closecall.align.weights import Match, Relation
from closecall.align.weights.matcher import Free, match_all
from closecall.judge.exact import SAME_MATHS
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.judging.stored import RecordedWeights
from closecall.recordings.records import Recording, Recordings, Role, Source, Value
from closecall.types.graph import Node
from closecall.types.precision import FLOAT32, FLOAT64, ONE_SEED_ROUNDOFFS, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE

LAST_PLACES = ONE_SEED_ROUNDOFFS * FLOAT32.roundoff
# A few numbers may be small beside the range that they were drawn from, or have been computed.
_BY_LUCK = 8


@dataclass(frozen=True)
class Start:
    """Two tensors that the runs started from. A split weight has one for each of its parts."""

    sides: tuple[Source, Source]
    match: Match
    gap: float
    # They are known to stand for the same thing, whatever their values.
    namesakes: bool = False

    @property
    def differs(self) -> bool:
        return not self.match.settled

    @property
    def equal(self) -> bool:
        return self.match.settled and self.match.relation is Relation.EQUAL

    @property
    def near(self) -> bool:
        """Apart in the last places, or one is the other cast to a narrower dtype."""
        return not (self.equal or self.differs)


def rank_pairs(recordings: Recordings) -> list[tuple[int, int]]:
    """Which ranks are compared. A single process is compared with each rank of the other side."""
    reference, candidate = (recording.rank.world_size for recording in recordings)
    return [(rank % reference, rank % candidate) for rank in range(max(reference, candidate))]


def pair_sources(recordings: Recordings, names: Names | None) -> list[Start]:
    pairs = rank_pairs(recordings)
    return [start for ranks in pairs for start in _of_ranks(recordings, ranks, names)]


def _of_ranks(
    recordings: Recordings, ranks: tuple[int, int], names: Names | None
) -> Iterator[Start]:
    sources = [
        {source.name: source for source in recording.sources if source.rank == rank}
        for recording, rank in zip(recordings, ranks, strict=True)
    ]

    def of_role(role: Role, among: Sequence[Iterable[str]] = sources) -> list[list[str]]:
        return [[n for n in among[side] if sources[side][n].role is role] for side in (0, 1)]

    def look(side: int, name: str) -> object:
        source = sources[side][name]
        node = recordings[side].nodes[source.node]
        return source.value.shape, (node.op, node.settings) if source.role is Role.DRAW else None

    def by_position(free: Free, _: Sequence[Match]) -> Iterator[tuple[str, str]]:
        for left in (of_role(role, free) for role in Role):
            if [look(REFERENCE, n) for n in left[0]] == [look(CANDIDATE, n) for n in left[1]]:
                yield from zip(*left, strict=True)

    weights, inputs = of_role(Role.WEIGHT), of_role(Role.INPUT)
    by_name = {old: new for new, old in pair_by_name(weights[0], weights[1], names).items()}
    # Where the names do not all line up, a shared one may be chance, or a folded layer.
    trusted = names is not None or len(by_name) == len(weights[0]) == len(weights[1])
    shared = {name: name for name in inputs[REFERENCE] if name in inputs[CANDIDATE]}
    stored = RecordedWeights(recordings, sources, lambda *sides: _relate(recordings, sides)[0])
    namesakes, sure = by_name | shared, by_name if trusted else {}
    for match in match_all(stored, namesakes, trusted=sure, guesses=[by_position]):
        for old, new in itertools.product(*(side.names for side in match.sides)):
            sides = sources[REFERENCE][old], sources[CANDIDATE][new]
            named = namesakes.get(old) == new and (match.settled or old in sure or old in shared)
            if match.is_plain or not match.settled:
                gap = _relate(recordings, sides)[1]
            else:
                coarse = max(precision_of(source.value.dtype).roundoff for source in sides)
                gap = 0.0 if match.relation is Relation.EQUAL else coarse
            yield Start(sides, match, gap, named or sides[REFERENCE].role is Role.DRAW)


def _relate(recordings: Recordings, sides: tuple[Source, Source]) -> tuple[Relation, float]:
    """As `relate`, but from sketches, and across machines. Also gives the relative gap."""
    reference, candidate = (source.value for source in sides)
    if reference.shape == candidate.shape:
        gap = values.relative_gap(reference, candidate)
    else:
        gap = _gap_of_parts(*(_parts(r, s) for r, s in zip(recordings, sides, strict=True)))
    if gap <= SAME_MATHS * FLOAT64.roundoff:
        return Relation.EQUAL, 0.0
    if not (values.holds_floats(reference) and values.holds_floats(candidate)):
        return Relation.DIFFERS, gap
    numel = max(math.prod(reference.shape), 1)
    made = any(r.nodes[s.node].parents for r, s in zip(recordings, sides, strict=True))
    lucky = made or (numel < sizes.STEADY_FROM and sides[REFERENCE].role is not Role.CONSTANT)
    allowed = LAST_PLACES * (_BY_LUCK if lucky else 1)
    coarse = max(precision_of(reference.dtype).roundoff, precision_of(candidate.dtype).roundoff)
    if reference.dtype != candidate.dtype:
        allowed += coarse
    elif coarse > FLOAT32.roundoff and not _too_many_differ(reference, candidate):
        # Cast to half precision, last places of float32 move a few elements by a whole place.
        allowed += 4 * coarse * math.sqrt(min(1, 1 / numel + LAST_PLACES / coarse / 4))
    return Relation.CANDIDATE_ROUNDED if gap <= allowed else Relation.DIFFERS, gap


def _too_many_differ(reference: Value, candidate: Value) -> bool:
    """In a small tensor even one moved element is rare."""
    if reference.whole is None or candidate.whole is None or reference.shape != candidate.shape:
        return False
    differing = int((reference.whole.real != candidate.whole.real).sum())
    return differing > (reference.whole.real.numel() >= sizes.STEADY_FROM)


def _parts(recording: Recording, source: Source) -> list[Node]:
    return [recording.nodes[s.node] for s in recording.sources if s.name == source.name]


def _gap_of_parts(reference: list[Node], candidate: list[Node]) -> float:
    """Ranks share out a batch or a weight. Their sums add up, in whatever order they did that."""
    first, second = (
        [math.fsum(sums) for sums in zip(*(node.fingerprint for node in nodes), strict=True)]
        for nodes in (reference, candidate)
    )
    numel, total, magnitude, energy, _ = first
    if len(reference) == len(candidate) or numel != second[0]:
        return math.inf
    units = magnitude, magnitude, energy
    gaps = (abs(a - b) for a, b in zip((total, magnitude, energy), second[1:4], strict=True))
    return max(map(sizes.ratio, gaps, units))
