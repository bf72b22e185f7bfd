"""The order in which tensors are paired: by name, by value, and last by guesses."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Protocol

from closecall.align.weights.arrangement import (
    Arrangement,
    Match,
    Shape,
)
from closecall.align.weights.biases import bias_layouts, bias_of
from closecall.align.weights.relation import Relation
from closecall.types.roles import CANDIDATE, REFERENCE

# The names that each side has left, in their stored order.
Free = tuple[dict[str, None], dict[str, None]]
# Proposes (reference name, candidate name) for tensors whose values may differ.
Guess = Callable[[Free, Sequence[Match]], Iterable[tuple[str, str]]]

# Gradients of one tensor agree to this share even in bfloat16. Those of two tensors seldom do.
AGREEING = 0.1
# Neighbours in a residual stream can. With a gap below this, no better match need be looked for.
CERTAIN = 1e-5


class Weights(Protocol):
    """What is known about the stored tensors of two sides."""

    @property
    def shapes(self) -> Sequence[Mapping[str, Shape]]: ...

    def is_constant(self, side: int, name: str) -> bool: ...

    def pair(self, reference: str, candidate: str) -> Match:
        """Two tensors that stand for each other, whatever their values."""

    def relation(self, sides: tuple[Arrangement, Arrangement]) -> Relation: ...

    def search(self, side: int, name: str, free: Free, *, parts: bool) -> Match | None:
        """The other side's best tensor for these values, or its best set of smaller ones."""

    def disagreement(self, match: Match) -> float:
        """The relative gap between the gradients, or the changed values. Zero if there are none."""


def match_all(
    weights: Weights,
    namesakes: Mapping[str, str],
    *,
    trusted: Container[str],
    early_guesses: Sequence[Guess] = (),
    guesses: Sequence[Guess] = (),
) -> list[Match]:
    """The matches, in the order of the reference's tensors.

    namesakes: reference name -> candidate name.
    trusted: those of the reference's names that are not shared by chance, as "2.weight" may be
        after a layer was removed.
    early_guesses: are taken before constants, such as zeros, are paired by value.
    """
    matcher = _Matcher(weights)
    named = [weights.pair(*names) for names in namesakes.items()]
    complete = all(len(shapes) == len(named) for shapes in weights.shapes)
    reordered = {bias_of(match.name) for match in named if match.suspect}
    for match in named:
        if match.settled:
            by_name = complete and match.name in trusted and match.name not in reordered
            sure = by_name or weights.disagreement(match) <= CERTAIN
        else:
            # A tensor of another size may have kept its name as one part of a split layer.
            sure = match.name in trusted and (complete or _same_size(weights, match))
        if sure:
            matcher.add(match)
    equal = [match for match in named if match.settled]
    matcher.by_value(equal, constants=False)
    matcher.follow_weights()
    matcher.guess(early_guesses)
    matcher.by_value(equal, constants=True)
    for match in named:
        matcher.add(match)
    matcher.guess(guesses)
    order = {name: index for index, name in enumerate(weights.shapes[REFERENCE])}
    return sorted(matcher.matches, key=lambda match: order[match.sides[REFERENCE].names[0]])


def _same_size(weights: Weights, match: Match) -> bool:
    both = zip(weights.shapes, match.sides, strict=True)
    return len({math.prod(shapes[side.names[0]]) for shapes, side in both}) == 1


class _Matcher:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._free: Free = dict.fromkeys(weights.shapes[0]), dict.fromkeys(weights.shapes[1])
        self.matches: list[Match] = []

    def add(self, match: Match) -> None:
        """Unless one of its tensors is taken."""
        held = [(free, n) for free, s in zip(self._free, match.sides, strict=True) for n in s.names]
        if all(name in free for free, name in held):
            self.matches.append(match)
            for free, name in held:
                del free[name]

    def guess(self, guesses: Sequence[Guess]) -> None:
        for guess in guesses:
            for reference, candidate in list(guess(self._free, self.matches)):
                if reference in self._free[REFERENCE] and candidate in self._free[CANDIDATE]:
                    self.add(self._weights.pair(reference, candidate))

    def by_value(self, namesakes: list[Match], *, constants: bool) -> None:
        """Equal tensors abound, so those whose gradients agree best are paired first.

        The rest is paired all the same, or a wrong gradient would go uncompared.
        """
        if not all(self._free):
            return
        weights = self._weights
        waiting = [
            (side, name)
            for side, free in enumerate(self._free)
            for name in free
            if weights.is_constant(side, name) == constants
        ]
        doubtful = dict[tuple[int, str], None]()
        for parts in (False, True):
            gaps = {each: self._take(*each, parts, CERTAIN) for each in waiting}
            found = {each: gap for each, gap in gaps.items() if gap is not None}
            for each in sorted(found, key=found.__getitem__):
                if found[each] <= AGREEING:
                    self._take(*each, parts, AGREEING)
            doubtful |= dict.fromkeys(found)
        for match in namesakes:
            if weights.is_constant(REFERENCE, match.name) == constants:
                self.add(match)
        for parts in (False, True):
            for each in doubtful:
                self._take(*each, parts, math.inf)

    def _take(self, side: int, name: str, parts: bool, limit: float) -> float | None:
        """Takes the best match if it disagrees by no more than the limit. Returns by how much."""
        if name not in self._free[side] or not self._free[1 - side]:
            return None
        if (match := self._weights.search(side, name, self._free, parts=parts)) is None:
            return None
        if (gap := self._weights.disagreement(match)) <= limit:
            self.add(match)
        return gap

    def follow_weights(self) -> None:
        """A zero bias shows no layout of its own. It has that of its layer's weight."""
        weights = self._weights
        for match in list(self.matches) if all(self._free) else ():
            names = [list(map(bias_of, side.names)) for side in match.sides]
            both = zip(names, self._free, strict=True)
            if match.relation is Relation.DIFFERS or not all(
                n in f for own, f in both for n in own
            ):
                continue
            if weights.is_constant(REFERENCE, match.sides[REFERENCE].names[0]):
                continue
            layouts = bias_layouts(match, names, weights.shapes)
            fitting = [m for s in layouts if (m := Match(s, weights.relation(s))).settled]
            best = min(fitting, key=weights.disagreement, default=None)
            if best and not match.layout_known and weights.disagreement(best) > CERTAIN:
                best = dataclasses.replace(best, layout_known=False)
            if best:
                self.add(best)
