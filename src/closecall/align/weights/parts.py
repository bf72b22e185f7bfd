"""Recognising a tensor as smaller ones that were concatenated, stacked or interleaved."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from closecall.align.weights.arrangement import Group, axis_orders, divisors
from closecall.align.weights.index import Index, numbers, spread
from closecall.align.weights.relation import Relation
from closecall.types.bits import CACHED_ELEMENTS, section

# Of tensors that look alike, only so many are read in full. Trying all would take quadratic time.
TRIED = 16
# Of equal tensors, so many are told apart by their gradients: a deep model's norms, or experts.
TOLD_APART = 512
# Enough elements of a gradient to tell it from another's, even if most are zero.
EFFECT_SAMPLES = 4096
# One element matches by chance among thousands of tensors. Only so many parts may rest on one.
_RUNS_OF_ONE = 4
# Where only gradients can show an interleaving, so many numbers of heads are tried.
_TURNS_TRIED = 32
# A halved gradient is off by half of the larger, and an unrelated one by more than all of it.
_UNRELATED = 0.9


@dataclass(frozen=True)
class Pool:
    """The tensors that the parts may come from."""

    tensors: Mapping[str, Tensor]
    # What the call gave for them: a gradient, or a changed value.
    effects: Mapping[str, Tensor]
    free: Container[str]
    index: Index
    # Of a region of the whole, and a part.
    relate: Callable[[Tensor, Tensor], Relation]


def walks(
    whole: Tensor, effect: Tensor | None, pool: Pool, *, constant: bool
) -> Iterator[tuple[tuple[int, ...], "Walk"]]:
    """The orders of its axes in which the whole reads as parts, and those parts."""
    by_effect = constant and effect is not None
    for turns in divisors(whole.numel())[:_TURNS_TRIED] if by_effect else (1,):
        for order in axis_orders(whole.shape):
            walk = Walk(
                whole.permute(order), None if effect is None else effect.permute(order), pool
            )
            if walk.run_in_turns(turns) if by_effect else walk.run():
                yield order, walk
    # The gradient may be wrong throughout. Then the parts are taken in their stored order.
    if by_effect and (walk := Walk(whole, None, pool)).run():
        yield tuple(range(whole.ndim)), walk


@dataclass
class Walk:
    """One pass along a whole, in reading order. Each part is found by its first elements."""

    whole: Tensor
    effect: Tensor | None
    pool: Pool
    parts: dict[str, Relation] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    _position: int = 0

    def run(self) -> bool:
        while self._position < self.whole.numel():
            if not (self._take_part() or self._take_interleaved()):
                return False
        return True

    def run_in_turns(self, turns: int) -> bool:
        """For a constant whole, in which the values cannot show where a run ends."""
        names, width, unrelated = list[str](), 0, 0
        while turns * width < self.whole.numel():
            room = self.whole.numel() // turns - width
            if (name := next(self._next_runs(width, turns, room, names), None)) is None:
                return False
            gap, size = self._effect_gap(name, width, turns)
            unrelated += gap > _UNRELATED * size
            # One may be the fault, or a gradient that is zero in theory, as a key bias has.
            if unrelated > 1 + len(names) // 2:
                return False
            names.append(name)
            width += self.pool.tensors[name].numel() // turns
        return self._accept(names, turns)

    def _take_part(self) -> bool:
        found = self._next_runs(self._position, 1, self.whole.numel() - self._position, [])
        return any(self._accept([name], 1) for name in itertools.islice(found, TRIED))

    def _take_interleaved(self) -> bool:
        hits = self.pool.index.parts_at(self.whole, self._position, self.pool.free)
        names = (name for hit in hits for name in hit.names if name not in self.parts)
        if (name := next(names, None)) is None:
            return False
        part = self.pool.tensors[name]
        matching = self._matching(part, 0, self._position, part.numel() // 2)
        # The elements after the first run may match too, by chance or as zeros.
        runs = [run for run in reversed(divisors(part.numel())) if run <= matching]
        return any(self._take_group(part.numel() // run) for run in runs[:TRIED])

    def _take_group(self, turns: int) -> bool:
        """Collects first runs, until the first part's second run follows."""
        names, runs = list[str](), list[int]()
        while runs.count(1) < _RUNS_OF_ONE:
            start = self._position + sum(runs)
            room = (self.whole.numel() - self._position) // turns - sum(runs)
            if (name := next(self._next_runs(start, turns, room, names), None)) is None:
                return False
            names.append(name)
            runs.append(self.pool.tensors[name].numel() // turns)
            first = self.pool.tensors[names[0]]
            resumes = self._matching(first, runs[0], start + runs[-1], runs[0]) == runs[0]
            if resumes and len(names) > 1 and self._accept(names, turns):
                return True
        return False

    def _next_runs(self, start: int, turns: int, room: int, used: list[str]) -> Iterator[str]:
        """Parts whose first run may lie here, the likeliest first."""
        pool = self.pool
        if room <= 0:
            return iter(())
        names = (
            name
            for hit in pool.index.parts_at(self.whole, start, pool.free)
            if hit.numel % turns == 0 and hit.numel // turns <= min(hit.matching, room)
            for name in hit.names
            if name not in self.parts and name not in used
        )
        fitting = (
            name
            for name in itertools.islice(names, TOLD_APART)
            if turns == 1 or self._has_run(pool.tensors[name], start, turns)
        )
        if self.effect is None or len(found := list(fitting)) < 2:
            return fitting if self.effect is None else iter(found)
        return iter(sorted(found, key=lambda name: self._effect_gap(name, start, turns)))

    def _has_run(self, part: Tensor, start: int, turns: int) -> bool:
        run = part.numel() // turns
        return self._matching(part, 0, start, run) == run

    def _effect_gap(self, name: str, start: int, turns: int) -> tuple[float, float]:
        """RMS of the gap between the gradients of a part's first run, and of the larger one."""
        if self.effect is None or (own := self.pool.effects.get(name)) is None:
            return math.inf, 0.0
        run = own.numel() // turns
        here, there = (
            spread(section(tensor, at, at + run), EFFECT_SAMPLES)
            for tensor, at in ((self.effect, start), (own, 0))
        )
        gap, *sizes = (math.sqrt(np.square(each).mean()) for each in (here - there, here, there))
        return gap, max(sizes)

    def _matching(self, part: Tensor, offset: int, start: int, most: int) -> int:
        """How many elements of the part, from `offset` on, the whole has from `start` on."""
        done, most = 0, min(most, self.whole.numel() - start)
        while done < most:
            # Most tries fail at once, so the blocks start small.
            stop = min(done + min(8 * done + 64, CACHED_ELEMENTS), most)
            here = numbers(section(self.whole, start + done, start + stop))
            there = numbers(section(part, offset + done, offset + stop))
            if (apart := np.abs(here - there) > self.pool.index.tolerance.reach(here)).any():
                return done + int(apart.argmax())
            done = stop
        return done

    def _accept(self, names: list[str], turns: int) -> bool:
        parts = [self.pool.tensors[name].reshape(turns, -1) for name in names]
        stop = self._position + sum(part.numel() for part in parts)
        region = section(self.whole, self._position, stop).reshape(turns, -1)
        relations = list(map(self.pool.relate, region.split([p.shape[1] for p in parts], 1), parts))
        if Relation.DIFFERS in relations:
            return False
        self.parts.update(zip(names, relations, strict=True))
        self.groups.append(Group(len(names), turns))
        self._position = stop
        return True
