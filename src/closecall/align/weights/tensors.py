"""Matching tensors whose elements can be read: those of live models, and of checkpoints."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from closecall.align.names import Names, pair_by_name
from closecall.align.weights.arrangement import (
    Arrangement,
    Group,
    Match,
    as_they_are,
    axis_orders,
    facing,
    regrouped,
)
from closecall.align.weights.guesses import by_correlation, by_pattern
from closecall.align.weights.index import Index, Tolerance, spread
from closecall.align.weights.interleaving import swapped, swapped_views
from closecall.align.weights.matcher import CERTAIN, Free, match_all
from closecall.align.weights.parts import EFFECT_SAMPLES, TOLD_APART, TRIED, Pool, walks
from closecall.align.weights.relation import Relation, combined, is_constant, relate
from closecall.measure import sizes
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, Trace

Tensors = Mapping[str, Tensor]


def match_weights(reference: Trace, candidate: Trace, names: Names | None) -> list[Match]:
    """The state tensors of two runs, in the order of the reference's."""
    tensors = reference.state.tensors, candidate.state.tensors
    namesakes = {old: new for new, old in pair_by_name(*tensors, names).items()}
    backward = reference.backward and candidate.backward
    effects = _effects(reference, backward), _effects(candidate, backward)
    weights = TensorWeights(tensors, effects, (reference.state.drifted, candidate.state.drifted))

    def by_position(free: Free, _: Sequence[Match]) -> Iterable[tuple[str, str]]:
        left = [[weights.shapes[side][name] for name in free[side]] for side in (0, 1)]
        return zip(*free, strict=True) if left[0] == left[1] and not namesakes else ()

    trusted = namesakes if names is not None or len(namesakes) in map(len, tensors) else ()
    return match_all(weights, namesakes, trusted=trusted, guesses=[by_position])


def match_renamed(reference: Tensors, candidate: Tensors) -> list[Match]:
    """Tensors that have no namesake, as in two checkpoints. They may have been changed too."""
    tensors = reference, candidate
    return match_all(
        TensorWeights(tensors),
        {},
        trusted=(),
        early_guesses=[functools.partial(by_pattern, tensors)],
        guesses=[functools.partial(by_correlation, tensors)],
    )


def _effects(trace: Trace, backward: bool) -> Tensors:
    kinds, held = (Kind.AFTER, Kind.GRADIENT) if backward else (Kind.AFTER,), trace.state.tensors
    return {
        key.name: result.real
        for kind in kinds
        for key, result in trace.results.items()
        if key.kind is kind and key.name in held and result.real.shape == held[key.name].shape
    }


class TensorWeights:
    """Answers the matcher from the elements. Only tensors that may match are read in full."""

    def __init__(
        self,
        tensors: Sequence[Tensors],
        effects: Sequence[Tensors] = ({}, {}),
        drifted: Sequence[frozenset[str]] = (frozenset(), frozenset()),
    ) -> None:
        """`effects` are gradients or changed values, which tell equal tensors apart."""
        self._tensors, self._effects, self._drifted = tensors, effects, drifted
        self.shapes = [{name: tuple(t.shape) for name, t in side.items()} for side in tensors]
        self._tolerance = Tolerance.of({t.dtype for own in tensors for t in own.values()})
        self._pools: dict[int, Pool] = {}
        self._constant: dict[tuple[int, str], bool] = {}

    def is_constant(self, side: int, name: str) -> bool:
        if (side, name) not in self._constant:
            self._constant[side, name] = is_constant(self._tensors[side][name])
        return self._constant[side, name]

    def relation(self, sides: tuple[Arrangement, Arrangement]) -> Relation:
        reference, candidate = (s.join(self._tensors[i].__getitem__) for i, s in enumerate(sides))
        return relate(reference, candidate)

    def pair(self, reference: str, candidate: str) -> Match:
        plain = as_they_are(reference, candidate)
        if reference in self._drifted[REFERENCE] or candidate in self._drifted[CANDIDATE]:
            return Match(plain, Relation.DIFFERS)
        if (relation := self.relation(plain)) is not Relation.DIFFERS:
            return Match(plain, relation)
        ways = (
            self._layouts(REFERENCE, reference, candidate),
            self._layouts(CANDIDATE, candidate, reference),
        )
        found = self._best(
            itertools.chain(*ways, self._swaps(reference, candidate)),
            self.is_constant(REFERENCE, reference),
        )
        if found is None:
            return Match(plain, Relation.DIFFERS)
        return dataclasses.replace(found, suspect=found.is_doubtful_layout)

    def search(self, side: int, name: str, free: Free, *, parts: bool) -> Match | None:
        pool, tensor = self._pool(1 - side, free), self._tensors[side][name]
        if not tensor.numel():
            empty = (n for n in free[1 - side] if self.shapes[1 - side].get(n) == tensor.shape)
            options = (Match(facing(side, *as_they_are(name, n)), Relation.EQUAL) for n in empty)
            return None if parts else next(options, None)
        if not parts:
            return self._single(side, name, pool) if tensor.numel() in pool.index.sizes else None
        smaller = tensor.numel() > min(pool.index.sizes, default=math.inf)
        return (
            self._best(self._joins(side, name, pool), self.is_constant(side, name))
            if smaller
            else None
        )

    def disagreement(self, match: Match) -> float:
        known = [[name in self._effects[i] for name in s.names] for i, s in enumerate(match.sides)]
        if not all(map(all, known)):
            return math.inf if any(map(any, known)) else 0.0
        reference, candidate = (
            spread(s.join(self._effects[i].__getitem__), EFFECT_SAMPLES)
            for i, s in enumerate(match.sides)
        )
        gap, *norms = (
            float(np.linalg.norm(v)) for v in (reference - candidate, reference, candidate)
        )
        return sizes.ratio(gap, max(norms))

    def _pool(self, side: int, free: Free) -> Pool:
        if side not in self._pools:
            held = {
                name: self._tensors[side][name]
                for name in free[side]
                if name in self._tensors[side]
            }
            test: Callable[[Tensor, Tensor], Relation] = (
                relate if side == CANDIDATE else lambda whole, part: relate(part, whole)
            )
            index = Index(held, self._tensors[1 - side].values())
            self._pools[side] = Pool(held, self._effects[side], free[side], index, test)
        return self._pools[side]

    def _single(self, side: int, name: str, pool: Pool) -> Match | None:
        tensor, constant = self._tensors[side][name], self.is_constant(side, name)
        told_apart = name in self._effects[side]
        for order in axis_orders(tensor.shape):
            found = pool.index.equal_to(tensor.permute(order), pool.free)
            others = list(itertools.islice(found, TOLD_APART if told_apart else TRIED))
            # Among equal tensors, a weight is likelier to have stayed a weight.
            others.sort(key=lambda other: other.rpartition(".")[2] != name.rpartition(".")[2])
            if not others:
                continue
            if len(others) > 1 and (told_apart or any(map(pool.effects.__contains__, others))):
                others.sort(key=lambda other: self._least_disagreement(side, name, other, order))
            for other in others[:TRIED]:
                options = self._layouts(side, name, other, None if constant else order)
                if match := self._best(options, constant):
                    return match
        if constant or side != REFERENCE:
            return None
        alike = itertools.islice(pool.index.starting_like(tensor, pool.free), TRIED)
        swaps = [
            match for other in alike for match in itertools.islice(self._swaps(name, other), 1)
        ]
        return min(swaps, key=self.disagreement, default=None)

    def _swaps(self, reference: str, candidate: str) -> Iterator[Match]:
        tensors = self._tensors[REFERENCE][reference], self._tensors[CANDIDATE][candidate]
        shapes = self.shapes[REFERENCE][reference], self.shapes[CANDIDATE][candidate]
        for view in swapped_views(*tensors, self._tolerance):
            sides = swapped((reference, candidate), shapes, view)
            if (relation := self.relation(sides)) is not Relation.DIFFERS:
                yield Match(sides, relation)

    def _least_disagreement(
        self, side: int, name: str, other: str, order: tuple[int, ...]
    ) -> float:
        ways = self._ways(side, name, other, None if self.is_constant(side, name) else order)
        return min(self.disagreement(Match(sides, Relation.EQUAL)) for sides in ways)

    def _ways(
        self, side: int, name: str, other: str, order: tuple[int, ...] | None
    ) -> Iterator[tuple[Arrangement, Arrangement]]:
        whole, part = (name, self.shapes[side][name]), (other, self.shapes[1 - side][other])
        orders = list(axis_orders(whole[1])) if order is None else [order]
        if order is None and not self.is_constant(side, name):
            tensor, sample = self._tensors[side][name], spread(self._tensors[1 - side][other])
            orders = [
                o for o in orders if self._tolerance.allows(spread(tensor.permute(o)), sample)
            ]
        if whole[1] == part[1] and self.is_constant(side, name):
            # Nothing says that it was transposed, and that would excuse a transposed gradient.
            orders = orders[:1]
        # An order that gives the other's very shape is likelier than one that needs a reshape too.
        orders.sort(key=lambda each: tuple(whole[1][axis] for axis in each) != part[1])
        return (regrouped(side, whole, each, [part], [Group(1)]) for each in orders)

    def _layouts(
        self, side: int, name: str, other: str, order: tuple[int, ...] | None = None
    ) -> Iterator[Match]:
        """The ways in which two tensors hold the same values."""
        numels = self._tensors[side][name].numel(), self._tensors[1 - side][other].numel()
        if numels[0] == numels[1] > 0:
            for sides in self._ways(side, name, other, order):
                if (relation := self.relation(sides)) is not Relation.DIFFERS:
                    yield Match(sides, relation)

    def _joins(self, side: int, name: str, pool: Pool) -> Iterator[Match]:
        tensor, effect = self._tensors[side][name], self._effects[side].get(name)
        for order, walk in walks(tensor, effect, pool, constant=self.is_constant(side, name)):
            parts = [(part, self.shapes[1 - side][part]) for part in walk.parts]
            sides = regrouped(side, (name, self.shapes[side][name]), order, parts, walk.groups)
            yield Match(sides, combined(walk.parts.values()))

    def _best(self, options: Iterable[Match], constant: bool) -> Match | None:
        """A constant tensor fits in any layout, so its gradient has to choose."""
        best, least = None, math.inf
        for option in options:
            if not constant or (gap := self.disagreement(option)) <= CERTAIN:
                return option
            if best is None or gap < least:
                best, least = option, gap
        return best
