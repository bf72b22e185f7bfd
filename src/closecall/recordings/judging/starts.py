"""Did both runs start from the same inputs, weights and random draws?"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from closecall.align.names import Names, pair_by_name
from closecall.align.weights import Match, Relation
from closecall.align.weights.arrangement import as_they_are
from closecall.align.weights.matcher import Free, match_all
from closecall.measure import sizes
from closecall.recordings.judging import values
from closecall.recordings.judging.batches import Argument, Batches, gap_of_sums, rank_pairs
from closecall.recordings.judging.stored import RecordedWeights
from closecall.recordings.records import Recordings, Role, Source, Value
from closecall.types.graph import Fingerprint
from closecall.types.precision import FLOAT32, FLOAT64, ONE_SEED_ROUNDOFFS, SAME_MATHS, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE

LAST_PLACES = ONE_SEED_ROUNDOFFS * FLOAT32.roundoff
# A few numbers may be small beside the range that they were drawn from, or have been computed.
_BY_LUCK = 8
# Weights that are further apart than this after the skipped steps may have met a fault there.
_MOST_DRIFT = 1e-4


@dataclass(frozen=True)
class Start:
    """Two tensors that the runs started from. A split weight has one for each of its parts."""

    sides: tuple[Source, Source]
    match: Match
    gap: float
    # They are known to stand for the same thing, whatever their values.
    namesakes: bool = False
    # The same samples in another order, or padded on the other side.
    rearranged: bool = False
    # The real values are equal, but one side's shadow has run on from earlier steps.
    carried: bool = False

    @property
    def step(self) -> int:
        return self.sides[REFERENCE].step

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


def pair_sources(recordings: Recordings, batches: Batches, names: Names | None) -> list[Start]:
    arguments = [argument for step in batches.arguments.values() for argument in step]
    taken = {id(source) for argument in arguments for own in argument.sides for source in own}
    starts = [start for argument in arguments for start in _of_argument(argument)]
    for ranks in rank_pairs(recordings):
        sources = [
            {s.name: s for s in recording.sources if s.rank == rank and id(s) not in taken}
            for recording, rank in zip(recordings, ranks, strict=True)
        ]
        starts += (_if_carried(recordings, s) for s in _matched(recordings, sources, names))
    return starts


def _of_argument(argument: Argument) -> Iterator[Start]:
    """Each part of a batch faces a part of the other side's, and stands for the whole."""
    relation = Relation.CANDIDATE_ROUNDED if argument.gap else Relation.EQUAL
    if argument.has_same_shapes or not argument.same_samples:
        relation = Relation.DIFFERS
    for index in range(max(map(len, argument.sides))):
        reference, candidate = (own[index % len(own)] for own in argument.sides)
        match = Match(as_they_are(reference.name, candidate.name), relation)
        yield Start((reference, candidate), match, argument.gap, True, argument.same_samples)


def _if_carried(recordings: Recordings, start: Start) -> Start:
    """That side's measured error includes what its shadow carries, so the gap is one rounding."""
    nodes = [r.nodes[source.node] for r, source in zip(recordings, start.sides, strict=True)]
    if not (start.equal and any(node.origin.stored and node.error for node in nodes)):
        return start
    match = dataclasses.replace(start.match, relation=Relation.CANDIDATE_ROUNDED)
    return dataclasses.replace(start, match=match, gap=nodes[0].roundoff, carried=True)


def _matched(
    recordings: Recordings, sources: list[dict[str, Source]], names: Names | None
) -> Iterator[Start]:
    def of_role(role: Role, among: Sequence[Iterable[str]] = sources) -> list[list[str]]:
        return [[n for n in among[side] if sources[side][n].role is role] for side in (0, 1)]

    def look(side: int, name: str) -> object:
        source = sources[side][name]
        node = recordings[side].nodes[source.node]
        return source.value.shape, (node.op, node.settings) if source.role is Role.DRAW else None

    def by_position(free: Free, _: Sequence[Match]) -> Iterator[tuple[str, str]]:
        groups = [of_role(role, free) for role in Role if role is not Role.DRAW]
        # A loader draws a seed for each epoch, which must not keep dropout's masks from pairing.
        draws = of_role(Role.DRAW, free)
        for kind in dict.fromkeys(look(REFERENCE, name) for name in draws[REFERENCE]):
            groups.append([[n for n in draws[side] if look(side, n) == kind] for side in (0, 1)])
        for left in groups:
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
        gap = _gap_of_shards(recordings, sides)
    if gap <= SAME_MATHS * FLOAT64.roundoff:
        return Relation.EQUAL, 0.0
    if not (values.holds_floats(reference) and values.holds_floats(candidate)):
        return Relation.DIFFERS, gap
    numel = max(math.prod(reference.shape), 1)
    made = any(r.nodes[s.node].parents for r, s in zip(recordings, sides, strict=True))
    lucky = made or (numel < sizes.STEADY_FROM and sides[REFERENCE].role is not Role.CONSTANT)
    allowed = LAST_PLACES * (_BY_LUCK if lucky else 1)
    if (skipped := recordings[REFERENCE].first_step) == recordings[CANDIDATE].first_step:
        # Rounding adds up over the steps that both runs took before they were recorded.
        allowed = max(allowed, min(allowed * (1 + skipped), _MOST_DRIFT))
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


def _gap_of_shards(recordings: Recordings, sides: tuple[Source, Source]) -> float:
    """Ranks may share out a tensor by hand. Their sums add up, in whatever order they did that."""
    reference, candidate = (
        [r.nodes[s.node].fingerprint for s in r.sources if s.name == source.name]
        for r, source in zip(recordings, sides, strict=True)
    )
    if len(reference) == len(candidate):
        return math.inf
    return gap_of_sums(*map(Fingerprint.of_parts, (reference, candidate)), padding=False)
