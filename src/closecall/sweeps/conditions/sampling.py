"""Cells that are chosen without a rule in mind: each is as unlike those before it as can be."""

import itertools
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from closecall.sweeps.conditions.axes import Axis, Spot, moved

# Random cells from which each next one is picked.
_TRIES = 12


class Sampler:
    """Counts how often each value, and each pair of values, has been run."""

    def __init__(self, axes: Sequence[Axis], chance: random.Random) -> None:
        self._axes, self._chance = axes, chance
        self._taken: set[Spot] = set()
        self._counts: Counter[tuple[int, int, int, int]] = Counter()
        self._pairs = list(itertools.combinations_with_replacement(range(len(axes)), 2))

    def add(self, spots: Iterable[Spot]) -> None:
        for spot in set(spots) - self._taken:
            self._taken.add(spot)
            self._counts.update(self._features(spot))

    def first(self) -> Iterator[Spot]:
        """Every pair of unordered values, every value of each ordered axis, and the far corners."""
        unordered = [index for index, axis in enumerate(self._axes) if not axis.ordered]
        ordered = [index for index, axis in enumerate(self._axes) if axis.ordered]
        for one, two in itertools.combinations_with_replacement(unordered, 2):
            for a, b in itertools.product(*(range(len(self._axes[i])) for i in (one, two))):
                if (one != two or a == b) and not self._counts[one, a, two, b]:
                    yield from self._best({one: a, two: b})
        for index in sorted(ordered, key=lambda index: -len(self._axes[index])):
            for position in self._axes[index].landmarks:
                if not self._counts[index, position, index, position]:
                    yield from self._best({index: position})
        # Thresholds on several axes leave a corner, which may be small.
        for end in (0, -1):
            ends = {index: self._axes[index].landmarks[end] for index in ordered}
            for _ in range(_TRIES // 2):
                yield from self._best(ends)

    def fresh(self, number: int) -> list[Spot]:
        return [spot for _ in range(number) for spot in self._best({})]

    def random_spot(self) -> Spot:
        return tuple(self._random_position(axis) for axis in self._axes)

    def _random_position(self, axis: Axis) -> int:
        if len(axis.landmarks) < len(axis) and self._chance.random() < 0.5:
            return self._chance.choice(axis.landmarks)
        return self._chance.randrange(len(axis))

    def _best(self, fixed: dict[int, int]) -> Iterator[Spot]:
        """A new cell with these positions, unless none is found."""
        tried = []
        for _ in range(_TRIES):
            spot = self.random_spot()
            for index, position in fixed.items():
                spot = moved(spot, index, position)
            if spot not in self._taken:
                tried.append(spot)
        if tried:
            best = min(tried, key=lambda spot: sum(map(self._crowding, self._features(spot))))
            self.add([best])
            yield best

    def _crowding(self, feature: tuple[int, int, int, int]) -> float:
        """The first run of a pair is worth far more than its hundredth."""
        return -1 / (1 + self._counts[feature])

    def _features(self, spot: Spot) -> list[tuple[int, int, int, int]]:
        return [(one, spot[one], two, spot[two]) for one, two in self._pairs]
