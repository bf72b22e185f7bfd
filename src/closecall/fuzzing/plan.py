"""The variations to try, in order: one change at a time, then several at once."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator

from closecall.fuzzing.example import Example, Role, role_of
from closecall.fuzzing.layouts import GRADIENT_LAYOUTS, LAYOUTS
from closecall.fuzzing.sizes import Dimension
from closecall.fuzzing.survey import Survey
from closecall.fuzzing.values import KINDS
from closecall.fuzzing.variations import (
    GRADIENTS,
    LAYOUT,
    SIZES,
    TUNING,
    VALUES,
    WEIGHTS,
    Change,
    Variation,
)

# Primes, and neighbours of powers of two, on both sides of the usual block sizes.
_LENGTHS = 1, 3, 17, 48, 127, 257
# A last dimension is often taken in one block, up to a limit that nobody has tested.
_LONG = 1031, 2048, 4099, 16411
# A variation has at most this many elements in an input, or four times the example's if more.
_MOST_ELEMENTS = 2**18
# These change little about a single input that "large" and "negative" do not.
_FOR_ALL_AT_ONCE = "positive", "huge", "small"
_FEWEST_ROWS = 3
_CHANGES_AT_ONCE = 2, 3


def plan(example: Example, survey: Survey, configurations: int, mixes: int) -> list[Variation]:
    """The kinds of change take turns, so that a short budget still meets each of them."""
    lists: list[list[Variation]] = [
        _in_turns(_sizes(example, survey, dimension) for dimension in survey.dimensions),
        _in_turns(_layouts(example, name) for name in example.inputs),
        list(_values(example, survey)),
        [
            (Change(GRADIENTS, None, name),)
            for name, layout in GRADIENT_LAYOUTS.items()
            if layout.rank <= survey.gradient_rank
        ],
        [(Change(WEIGHTS),)] * (survey.has_constant_weights and survey.can_move_weights),
        [(Change(TUNING, None, index),) for index in range(1, configurations)],
    ]
    singles = _in_turns(lists)
    costly = [variation for variation in singles if growth(variation) > 4]
    cheap = [variation for variation in singles if variation not in costly]
    mixed = _mixes(example, cheap, random.Random(example.job.seed))
    every = (*cheap, *sorted(costly, key=growth), *itertools.islice(mixed, mixes))
    return list(dict.fromkeys(every))


def quicker(example: Example, survey: Survey, factor: float) -> Variation:
    """Smaller leading sizes, for about `factor` times less work. Last sizes decide the blocks."""
    changes = []
    for dimension in sorted(survey.dimensions, key=lambda d: d.slots[0].axis):
        name, axis = dimension.slots[0]
        size = dimension.length
        while axis < example.inputs[name].ndim - 1 and factor > 1 and size >= 2 * _FEWEST_ROWS:
            size, factor = size // 2, factor / 2
        changes += [Change(SIZES, dimension, size)] * (size != dimension.length)
    return tuple(changes)


def growth(variation: Variation) -> float:
    """By how much it multiplies the work, roughly."""
    sizes = (change for change in variation if change.aspect == SIZES)
    return math.prod(change.value / change.target.length for change in sizes)


def fits(example: Example, variation: Variation) -> bool:
    sizes = [change for change in variation if change.aspect == SIZES]
    for name, tensor in example.inputs.items():
        factors = (c.value / c.target.length for c in sizes for s in c.target.slots if s[0] == name)
        if tensor.numel() * math.prod(factors) > max(_MOST_ELEMENTS, 4 * tensor.numel()):
            return False
    return True


def _in_turns(lists: Iterable[Iterable[Variation]]) -> list[Variation]:
    turns = itertools.zip_longest(*lists)
    return [variation for turn in turns for variation in turn if variation]


def _sizes(example: Example, survey: Survey, dimension: Dimension) -> Iterator[Variation]:
    n = dimension.length
    is_last = any(axis == example.inputs[name].ndim - 1 for name, axis in dimension.slots)
    for size in dict.fromkeys((n + 1, n - 1, 2 * n, *_LENGTHS, *(_LONG if is_last else ()))):
        variation: Variation = (Change(SIZES, dimension, size),)
        if not fits(example, variation) or size in _LONG:
            # The other sizes make room, and keep an interpreted kernel quick.
            others = (d for d in survey.dimensions if d != dimension and d.length > 16)
            variation += tuple(Change(SIZES, other, 16) for other in others)
        if size not in (0, n) and fits(example, variation):
            yield variation


def _layouts(example: Example, name: str) -> Iterator[Variation]:
    tensor = example.inputs[name]
    for layout, (_, rank, _) in LAYOUTS.items():
        if tensor.ndim >= rank and tensor.numel() > 1:
            yield (Change(LAYOUT, (name,), layout),)


def _values(example: Example, survey: Survey) -> Iterator[Variation]:
    roles = {name: role_of(tensor) for name, tensor in example.inputs.items()}

    def applies(kind: str, name: str) -> bool:
        tensor = example.inputs[name]
        if kind == "both signs":
            return not tensor.is_complex() and bool((tensor >= 0).all() or (tensor <= 0).all())
        if kind == "masked":
            return survey.takes_masked_scores and tensor.ndim > 0
        return name in survey.labels if kind == "ignored" else True

    for kind in KINDS:
        names = [n for n, role in roles.items() if role in KINDS[kind].roles and applies(kind, n)]
        if kind not in _FOR_ALL_AT_ONCE:
            yield from ((Change(VALUES, (name,), kind),) for name in names)
        elif names:
            yield (Change(VALUES, tuple(names[: 1 if kind == "huge" else None]), kind),)
    # Values that tie across inputs, as in `maximum(a, b)` or a loss with a perfect prediction.
    if len(data := tuple(name for name, role in roles.items() if role is Role.DATA)) > 1:
        yield (Change(VALUES, data, "zero row"),)


def _mixes(example: Example, singles: list[Variation], rng: random.Random) -> Iterator[Variation]:
    by_aspect: dict[str, list[Change]] = {}
    for change in (change for variation in singles for change in variation):
        by_aspect.setdefault(change.aspect, []).append(change)
    # Two sizes that are both off a block's edge are the commonest pair.
    aspects = [*by_aspect, *[SIZES] * (SIZES in by_aspect)]
    for _ in range(100 * len(singles)):
        count = min(rng.choice(_CHANGES_AT_ONCE), len(aspects))
        changes = [rng.choice(by_aspect[aspect]) for aspect in rng.sample(aspects, count)]
        mix = tuple({change[:2]: change for change in changes}.values())
        if len(mix) > 1 and growth(mix) <= 4 and fits(example, mix):
            yield mix
