"""What the weight matcher needs to know, from what two recordings kept of their tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from closecall.align.weights import Arrangement, Match, Relation
from closecall.align.weights.arrangement import Group, as_they_are, facing, regrouped
from closecall.align.weights.matcher import CERTAIN, Free
from closecall.align.weights.parts import TOLD_APART, TRIED
from closecall.align.weights.sums import SumIndex
from closecall.align.weights.tensors import TensorWeights
from closecall.recordings.judging import values
from closecall.recordings.judging.regrouped import Part, has_sums, join
from closecall.recordings.records import Recordings, Role, Source
from closecall.types.graph import Node
from closecall.types.precision import FLOAT32, ONE_SEED_ROUNDOFFS, precision_of
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind


class RecordedWeights:
    """A small tensor was kept whole, and a large one as a digest, a sketch and sums."""

    def __init__(
        self,
        recordings: Recordings,
        sources: Sequence[Mapping[str, Source]],
        relate: Callable[[Source, Source], Relation],
    ) -> None:
        """`relate` is for two tensors in one layout."""
        self._recordings, self._sources, self._relate = recordings, sources, relate
        self.shapes = [{name: s.value.shape for name, s in own.items()} for own in sources]
        self._effects = [self._first_effects(side) for side in (REFERENCE, CANDIDATE)]
        self._small = TensorWeights(
            [
                {n: s.value.whole.real for n, s in own.items() if s.value.whole and _may_regroup(s)}
                for own in sources
            ],
            [
                {n: values.exact_of(p.value.whole) for n, p in own.items() if p.value.whole}
                for own in self._effects
            ],
        )
        self._shelves: list[dict[object, dict[str, None]]] = [{}, {}]
        for shelves, own in zip(self._shelves, sources, strict=True):
            for name, source in own.items():
                for key in (source.value.digest, source.value.shape):
                    shelves.setdefault(key, {})[name] = None
        self._indices: dict[tuple[int, bool], SumIndex] = {}
        dtypes = {source.value.dtype for own in sources for source in own.values()}
        self._roundoff = ONE_SEED_ROUNDOFFS * FLOAT32.roundoff + max(
            (precision_of(dtype).roundoff for dtype in dtypes), default=0.0
        )

    def is_constant(self, side: int, name: str) -> bool:
        numel, total, _, energy, _ = self._node(side, name).fingerprint
        return math.isclose(total * total, numel * energy)

    def relation(self, sides: tuple[Arrangement, Arrangement]) -> Relation:
        if self._are_small(sides):
            return self._small.relation(sides)
        if any(len(s.names) > 1 or (s.layout and s.layout.is_permuted) for s in sides):
            return Relation.DIFFERS
        found = self._in_order(REFERENCE, sides[REFERENCE].names[0], sides[CANDIDATE].names[0])
        return found.relation if found else Relation.DIFFERS

    def pair(self, reference: str, candidate: str) -> Match:
        plain = as_they_are(reference, candidate)
        sources = self._sources[REFERENCE][reference], self._sources[CANDIDATE][candidate]
        match = Match(plain, self._relate(*sources))
        if match.settled or not all(map(_may_regroup, sources)):
            return match
        if self._are_small(plain):
            return self._small.pair(reference, candidate)
        if found := self._in_order(REFERENCE, reference, candidate):
            return dataclasses.replace(found, suspect=found.is_doubtful_layout)
        index = SumIndex({candidate: self._node(CANDIDATE, candidate)})
        # Under one shape, a small change to a few elements would pass for a cast.
        roundoff = self._roundoff * (sources[0].value.shape != sources[1].value.shape)
        for _, proven in index.runs(self._node(REFERENCE, reference), roundoff):
            return Match(plain, _relation(proven), suspect=True, layout_known=False)
        return match

    def search(self, side: int, name: str, free: Free, *, parts: bool) -> Match | None:
        best, least = None, math.inf
        for option in itertools.islice(self._options(side, name, free, parts), TOLD_APART):
            if (gap := self.disagreement(option)) <= CERTAIN:
                return option
            if best is None or gap < least:
                best, least = option, gap
        return best

    def disagreement(self, match: Match) -> float:
        known = [[n in self._effects[i] for n in s.names] for i, s in enumerate(match.sides)]
        if not all(map(all, known)):
            return math.inf if any(map(any, known)) else 0.0
        parts = [[self._effects[i][n] for n in s.names] for i, s in enumerate(match.sides)]
        joined = join(match, parts)
        return values.relative_gap(*joined.values) if joined else 0.0

    def _options(self, side: int, name: str, free: Free, parts: bool) -> Iterator[Match]:
        source, seen = self._sources[side][name], set[str]()
        for key, most in (
            () if parts else ((source.value.digest, None), (source.value.shape, TRIED))
        ):
            shelf = self._shelves[1 - side].get(key, {})
            for taken in list(itertools.takewhile(lambda n: n not in free[1 - side], shelf)):
                del shelf[taken]
            for other in itertools.islice((n for n in shelf if n in free[1 - side]), most):
                if other not in seen and (match := self._in_order(side, name, other)):
                    seen.add(other)
                    yield match
        if not _may_regroup(source):
            return
        if source.value.whole:
            yield from filter(None, [self._small.search(side, name, free, parts=parts)])
            return
        for names, proven in self._index(1 - side, free, parts).runs(
            self._node(side, name), self._roundoff
        ):
            if (len(names) > 1) == parts and all(
                n in free[1 - side] and n not in seen for n in names
            ):
                sides = facing(side, Arrangement((name,)), Arrangement(names))
                in_order = None if parts else self._in_order(side, name, names[0])
                yield in_order or Match(sides, _relation(proven), layout_known=False)

    def _in_order(self, side: int, name: str, other: str) -> Match | None:
        """If both hold the same values in reading order."""
        own, others = self._sources[side][name], self._sources[1 - side][other]
        shapes = own.value.shape, others.value.shape
        reshapes = (
            _may_regroup(own) and _may_regroup(others) and len(set(map(math.prod, shapes))) == 1
        )
        if shapes[0] != shapes[1] and not reshapes:
            return None
        order = tuple(range(len(shapes[0])))
        sides = regrouped(side, (name, shapes[0]), order, [(other, shapes[1])], [Group(1)])
        reference, candidate = (own, others) if side == REFERENCE else (others, own)
        value = values.reshaped(candidate.value, reference.value.shape)
        match = Match(sides, self._relate(reference, dataclasses.replace(candidate, value=value)))
        return match if match.settled else None

    def _index(self, side: int, free: Free, parts: bool) -> SumIndex:
        """Parts get an index of their own, without the tensors between them that have paired."""
        if (side, parts) not in self._indices:
            left = (self._sources[side][name] for name in free[side])
            nodes = {s.name: self._node(side, s.name) for s in left if _may_regroup(s)}
            self._indices[side, parts] = SumIndex(
                {
                    n: node
                    for n, node in nodes.items()
                    if has_sums(self._sources[side][n].value, node)
                }
            )
        return self._indices[side, parts]

    def _are_small(self, sides: tuple[Arrangement, Arrangement]) -> bool:
        return all(n in self._small.shapes[i] for i, s in enumerate(sides) for n in s.names)

    def _node(self, side: int, name: str) -> Node:
        return self._recordings[side].nodes[self._sources[side][name].node]

    def _first_effects(self, side: int) -> dict[str, Part]:
        """Each source's first gradient, or else its first change."""
        recording, sources = self._recordings[side], self._sources[side]
        backward = all(any(o.kind is Kind.GRADIENT for o in r.outcomes) for r in self._recordings)
        kinds = (Kind.AFTER, Kind.GRADIENT) if backward else (Kind.AFTER,)
        return {
            o.name: Part(o.value, recording.nodes[o.node])
            for kind in kinds
            for o in reversed(recording.outcomes)
            if o.kind is kind and (source := sources.get(o.name))
            if (o.rank, o.value.shape) == (source.rank, source.value.shape)
        }


def _may_regroup(source: Source) -> bool:
    return source.role is Role.WEIGHT or source.trainable


def _relation(proven: bool) -> Relation:
    return Relation.EQUAL if proven else Relation.CANDIDATE_ROUNDED
