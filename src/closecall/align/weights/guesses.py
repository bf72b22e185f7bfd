"""Tensors that were renamed and also changed, so that neither name nor value finds them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from closecall.align.weights.arrangement import Match
from closecall.align.weights.index import spread
from closecall.align.weights.matcher import Free
from closecall.types.roles import CANDIDATE, REFERENCE

# Below this correlation the reference explains under a quarter of the candidate's variance.
RELATED = 0.5
# Among 64 independent values, a correlation that counts as related is four sigma out.
_FEWEST_TO_CORRELATE = 64
_CORRELATED_SAMPLES = 4096

Tensors = Sequence[Mapping[str, Tensor]]


def by_pattern(tensors: Tensors, free: Free, matches: Sequence[Match]) -> Iterator[tuple[str, str]]:
    """If "layers.0.weight" became "blocks.0.weight", "layers.1.bias" became "blocks.1.bias"."""
    renames = ((side.names[0] for side in match.sides) for match in matches if match.is_single)
    rules = dict(rule for old, new in renames for rule in _rules(new, old))
    for name in free[CANDIDATE]:
        for old in _rewritten(name, rules):
            numel = tensors[CANDIDATE][name].numel()
            if old in free[REFERENCE] and tensors[REFERENCE][old].numel() == numel:
                yield old, name


def _rules(new: str, old: str) -> Iterator[tuple[str, str]]:
    """What one known rename suggests: of its module, and of single parts of a name."""
    yield new.rpartition(".")[0] + ".", old.rpartition(".")[0] + "."
    new_parts, old_parts = new.split("."), old.split(".")
    if len(new_parts) == len(old_parts):
        yield from (pair for pair in zip(new_parts, old_parts, strict=True) if pair[0] != pair[1])


def _rewritten(name: str, rules: dict[str, str]) -> Iterator[str]:
    module, _, leaf = name.rpartition(".")
    if f"{module}." in rules:
        for spelling in (leaf, rules.get(leaf, leaf)):
            yield (rules[f"{module}."] + spelling).removeprefix(".")
    yield ".".join(rules.get(part, part) for part in name.split("."))


def by_correlation(tensors: Tensors, free: Free, _: Sequence[Match]) -> Iterator[tuple[str, str]]:
    """Tensors that have the same place among those of their shape, and related values."""
    waiting: dict[object, list[str]] = defaultdict(list)
    for name in reversed(free[REFERENCE]):
        waiting[tensors[REFERENCE][name].shape].append(name)
    for name in free[CANDIDATE]:
        tensor = tensors[CANDIDATE][name]
        if waiting[tensor.shape] and tensor.numel() >= _FEWEST_TO_CORRELATE:
            old = waiting[tensor.shape].pop()
            both = [spread(each, _CORRELATED_SAMPLES) for each in (tensors[REFERENCE][old], tensor)]
            if all(map(np.ptp, both)) and np.corrcoef(both[0], both[1])[0, 1] >= RELATED:
                yield old, name
