"""From a variation that fails to the smallest one, and to the rule that its sizes follow."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from closecall.fuzzing.example import Example
from closecall.fuzzing.plan import fits
from closecall.fuzzing.trials import Outcome, Status
from closecall.fuzzing.variations import SIZES, VALUES, Change, Variation, size_title

Try = Callable[[Variation], Outcome]
Rule = tuple[str, Callable[[int], bool]]

_BLOCKS = tuple(2**power for power in range(1, 15))
# Enough to tell apart all the rules below, and to check the one that is left.
_PROBES = 14
_CHECKS = 3


@dataclass
class Failure:
    variation: Variation
    outcome: Outcome
    words: str = ""


def narrowed(example: Example, failure: Failure, attempt: Try) -> Failure:
    """Whatever the budget has no time for is left as it is."""
    for change in failure.variation:
        for smaller in _without(failure.variation, change):
            if smaller and (outcome := attempt(smaller)).status is Status.FAILED:
                failure = Failure(smaller, outcome)
                break
    words = []
    for index, change in enumerate(failure.variation):
        if change.aspect == SIZES:
            failure, rule = _size_rule(example, failure, index, attempt)
            words.append(f"{size_title(change.target, example)} {rule}")
        else:
            words.append(change.words(example))
    return Failure(failure.variation, failure.outcome, " and ".join(words))


def _without(variation: Variation, change: Change) -> Iterator[Variation]:
    others = tuple(other for other in variation if other != change)
    yield others
    if change.aspect == VALUES and len(change.target) > 1:
        yield from ((*others, change._replace(target=(name,))) for name in change.target)


def _rules(usual: int) -> Iterator[Rule]:
    """The simplest first."""

    def above(limit: int) -> Rule:
        return f"is above {limit:,}", lambda n: n > limit

    def off(block: int) -> Rule:
        return f"is not a multiple of {block:,}", lambda n: n % block != 0

    def both(first: Rule, second: Rule) -> Rule:
        return f"{first[0]} and {second[0][3:]}", lambda n: first[1](n) and second[1](n)

    def below(limit: int) -> Rule:
        return f"is below {limit:,}", lambda n: n < limit

    yield "is 1", lambda n: n == 1
    yield "is odd", lambda n: n % 2 == 1
    yield "is not a power of two", lambda n: n & (n - 1) != 0
    yield f"is not {usual:,}", lambda n: n != usual
    yield from map(off, _BLOCKS[1:])
    yield from map(above, (1, *_BLOCKS, usual))
    yield from map(below, (*_BLOCKS[1:], usual))
    yield from (both(above(block), off(block)) for block in _BLOCKS)
    yield from (both(above(1), off(block)) for block in _BLOCKS)


def _size_rule(example: Example, failure: Failure, index: int, attempt: Try) -> tuple[Failure, str]:
    """Each probe is the size that rules out most of the rules that still fit."""
    change, start = failure.variation[index], failure.variation
    usual, first = change.target.length, change.value

    def at(size: int) -> Variation:
        return (*start[:index], change._replace(value=size), *start[index + 1 :])

    near = (n + step for n in (*_BLOCKS, usual) for step in (-1, 0, 1))
    pool = {1, *near, *(3 * block for block in _BLOCKS)} - {usual, first}
    pool = {n for n in pool if 0 < n <= 2 * max(usual, first) and fits(example, at(n))}
    fails, failures = {usual: False, first: True}, {first: failure}

    def fitting() -> list[Rule]:
        return [rule for rule in _rules(usual) if all(rule[1](n) == f for n, f in fails.items())]

    def probe(size: int) -> None:
        pool.remove(size)
        outcome = attempt(at(size))
        if outcome.status in (Status.PASSED, Status.FAILED):
            fails[size] = outcome.status is Status.FAILED
        if outcome.status is Status.FAILED:
            failures[size] = Failure(at(size), outcome)

    # After a crash or a hang each probe costs a new worker, and the budget may end them early.
    for _ in range(_PROBES):
        rules = fitting()
        splits = {n: sum(holds(n) for _, holds in rules) for n in sorted(pool)}
        best = max(splits, key=lambda n: min(splits[n], len(rules) - splits[n]), default=None)
        if best is None or splits[best] in (0, len(rules)):
            break
        probe(best)
    for _ in range(_CHECKS):
        rules = fitting()
        smaller = [n for n in sorted(pool) if n < min(failures) and (not rules or rules[0][1](n))]
        if smaller:
            probe(smaller[0])
    smallest, rules = failures[min(failures)], fitting()
    if rules and not any(0 < sum(holds(n) for _, holds in rules) < len(rules) for n in pool):
        return smallest, rules[0][0]
    listed = [", ".join(f"{n:,}" for n in sorted(fails) if fails[n] is f) for f in (True, False)]
    return smallest, f"is {' or '.join(listed[0].rsplit(', ', 1))} (but not {listed[1]})"
