"""Choosing which points of the grid to run, until a rule explains their outcomes.

The choices depend on the outcomes alone, so a resumed sweep asks for the same cells again.
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from closecall.sweeps.conditions.axes import Axis, Spot, every_spot, grid_size
from closecall.sweeps.conditions.challenges import edges, halfway
from closecall.sweeps.conditions.fitting import Rules, fit_rules
from closecall.sweeps.conditions.sampling import Sampler

# Up to here, covering the grid and testing a rule would save too little to give up certainty.
SMALL_GRID = 200
# Where no rule fits, a grid up to this size is finished, so that the list of cells is whole.
# A larger one ends after this many cells beyond its first cover.
MOST_CELLS = 2000
# Fresh cells are run until this share of the grid is known, which leaves room below one half to
# correct a rule that they refute; but never more than so many of them.
_SHARE, _MOST_FRESH = 0.42, 300
# A rule stands only once it has predicted this many cells. One that is wrong on a tenth of the grid
# gets through that 3 times in 100.
_PREDICTED = 32
# Cells on which the rules are checked against each other, and how many disputed ones are run.
_CHECKED, _DISPUTES = 4000, 4
# Random outcomes refute every rule at once. Bisection takes one fit for each halving.
_MOST_FITS = 150


@dataclass(frozen=True)
class Survey:
    outcomes: dict[Spot, str]
    rules: Rules
    # Cells that ran after the rules were last changed, all as they predicted.
    predicted: int = 0


def search(
    axes: Sequence[Axis],
    labels_of: Callable[[list[Spot]], list[str]],
    must_finish: Callable[[], bool],
) -> Survey:
    """`labels_of` runs points. `must_finish` is asked before any point is left unrun."""
    outcomes: dict[Spot, str] = {}

    def run(spots: Iterable[Spot]) -> None:
        if new := [spot for spot in dict.fromkeys(spots) if spot not in outcomes]:
            outcomes.update(zip(new, labels_of(new), strict=True))

    survey = _sample(axes, run, outcomes) if grid_size(axes) > SMALL_GRID else None
    if survey and not must_finish():
        return survey
    run(every_spot(axes))
    return Survey(outcomes, fit_rules(axes, outcomes))


def _sample(
    axes: Sequence[Axis], run: Callable[[Iterable[Spot]], None], outcomes: dict[Spot, str]
) -> Survey | None:
    """Fit rules and test them on further points. None if the grid should be run whole."""
    size = grid_size(axes)
    sampler = Sampler(axes, random.Random(0))
    run(sampler.first())
    enough = min(int(_SHARE * size), len(outcomes) + _MOST_FRESH)
    limit = len(outcomes) + MOST_CELLS
    checked = _checked(axes, sampler)
    for _ in range(_MOST_FITS):
        rules, known = fit_rules(axes, outcomes), len(outcomes)
        while all(rules.values()) and _agree(rules, outcomes) and len(outcomes) < limit:
            sampler.add(outcomes)
            lacking = max(enough - len(outcomes), known + _PREDICTED - len(outcomes))
            trial = _challenges(axes, rules, outcomes, checked)
            if not (trial := trial or sampler.fresh(min(lacking, _PREDICTED))):
                return Survey(outcomes, rules, len(outcomes) - known)
            run(trial)
        if len(outcomes) == known:
            # More cells may show a rule that the search has missed so far.
            sampler.add(outcomes)
            run(sampler.fresh(min(enough - known, known // 2)))
        if len(outcomes) == known or len(outcomes) >= limit:
            break
    if size > MOST_CELLS and len(outcomes) < size:
        return Survey(outcomes, dict.fromkeys(outcomes.values()))
    return None


def _checked(axes: Sequence[Axis], sampler: Sampler) -> list[Spot]:
    if grid_size(axes) > _CHECKED:
        return [sampler.random_spot() for _ in range(_CHECKED)]
    return random.Random(0).sample(list(every_spot(axes)), grid_size(axes))


def _predicted(rules: Rules, spot: Spot) -> list[str]:
    return [label for label, rule in rules.items() if rule and rule.holds(spot)]


def _agree(rules: Rules, outcomes: Mapping[Spot, str]) -> bool:
    return all(_predicted(rules, spot) == [label] for spot, label in reversed([*outcomes.items()]))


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
        or [spot for spot in new(checked) if len(_predicted(rules, spot)) != 1][:_DISPUTES]
        or new(spot for term, rivals in terms for spot in edges(axes, term, rivals, outcomes))
    )
