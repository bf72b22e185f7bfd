"""The order of a sweep. It runs nothing: it yields cells, and is sent their outcomes.

Its choices depend on those outcomes alone, so a resumed sweep asks for the same cells again.
"""

import random
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass

from closecall.sweeps.conditions.axes import Axis, Spot, every_spot, grid_size
from closecall.sweeps.conditions.challenges import edges, halfway
from closecall.sweeps.conditions.coverage import Coverage
from closecall.sweeps.conditions.fitting import Rules, fit_rules

# Up to here, covering the grid and testing a rule would save too little to give up certainty.
SMALL_GRID = 200
# Where no rule fits, a grid up to this size is finished, so that the list of cells is whole.
# A larger one ends after this many cells beyond its first cover.
MOST_CELLS = 2000
# Fresh cells are run until this share of the grid is known, which leaves room below one half to
# mend a rule that they refute; but never more than so many of them.
_SHARE, _MOST_FRESH = 0.42, 300
# A rule stands only once it has foretold this many cells. One that is wrong on a tenth of the grid
# gets through that 3 times in 100.
_FORETOLD = 32
# Cells on which the rules are checked against each other, and how many disputed ones are run.
_CHECKED, _DISPUTES = 4000, 4
# Random outcomes refute every rule at once. Bisection takes one fit for each halving.
_MOST_FITS = 150


@dataclass(frozen=True)
class Survey:
    outcomes: dict[Spot, str]
    rules: Rules
    # Cells that ran after the rules were last changed, all as they foretold.
    foretold: int = 0


Search = Generator[list[Spot], list[str], Survey]


def search(axes: Sequence[Axis]) -> Search:
    outcomes: dict[Spot, str] = {}

    def run(spots: Iterable[Spot]) -> Generator[list[Spot], list[str], None]:
        if new := [spot for spot in dict.fromkeys(spots) if spot not in outcomes]:
            outcomes.update(zip(new, (yield new), strict=True))

    size = grid_size(axes)
    if size > SMALL_GRID:
        coverage = Coverage(axes, random.Random(0))
        yield from run(coverage.first())
        enough = min(int(_SHARE * size), len(outcomes) + _MOST_FRESH)
        limit = len(outcomes) + MOST_CELLS
        checked = _checked(axes, coverage)
        for _ in range(_MOST_FITS):
            rules, known = fit_rules(axes, outcomes), len(outcomes)
            while all(rules.values()) and _agree(rules, outcomes) and len(outcomes) < limit:
                coverage.add(outcomes)
                lacking = max(enough - len(outcomes), known + _FORETOLD - len(outcomes))
                trial = _challenges(axes, rules, outcomes, checked)
                if not (trial := trial or coverage.fresh(min(lacking, _FORETOLD))):
                    return Survey(outcomes, rules, len(outcomes) - known)
                yield from run(trial)
            if len(outcomes) == known:
                # More cells may show a rule that the search has missed so far.
                coverage.add(outcomes)
                yield from run(coverage.fresh(min(enough - known, known // 2)))
            if len(outcomes) == known or len(outcomes) >= limit:
                break
        if size > MOST_CELLS and len(outcomes) < size:
            return Survey(outcomes, dict.fromkeys(outcomes.values()))
    yield from run(every_spot(axes))
    return Survey(outcomes, fit_rules(axes, outcomes))


def _checked(axes: Sequence[Axis], coverage: Coverage) -> list[Spot]:
    if grid_size(axes) > _CHECKED:
        return [coverage.random_spot() for _ in range(_CHECKED)]
    return random.Random(0).sample(list(every_spot(axes)), grid_size(axes))


def _foretold(rules: Rules, spot: Spot) -> list[str]:
    return [label for label, rule in rules.items() if rule and rule.holds(spot)]


def _agree(rules: Rules, outcomes: Mapping[Spot, str]) -> bool:
    return all(_foretold(rules, spot) == [label] for spot, label in reversed([*outcomes.items()]))


def _challenges(
    axes: Sequence[Axis], rules: Rules, outcomes: Mapping[Spot, str], checked: Sequence[Spot]
) -> list[Spot]:
    """The cheapest kind that still has a cell to run."""
    terms = [
        (term, [other for other in (*rule.terms, *rule.unless) if other is not term])
        for rule in filter(None, rules.values())
        for term in filter(None, rule.terms)
    ]

    def new(spots: Iterable[Spot]) -> list[Spot]:
        return [spot for spot in spots if spot not in outcomes]

    return (
        new(spot for term, _ in terms for spot in halfway(axes, term, outcomes))
        or [spot for spot in new(checked) if len(_foretold(rules, spot)) != 1][:_DISPUTES]
        or new(spot for term, rivals in terms for spot in edges(axes, term, rivals, outcomes))
    )
