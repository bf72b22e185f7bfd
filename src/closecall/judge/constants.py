"""Finding the constants that only one side has: stored tables, folded weights and typed digits."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from closecall.align.weights.sums import SumIndex
from closecall.judge.observed import Observed, Sides
from closecall.types.graph import Node, Origin

# With fewer digits than this a number is meant as it stands, as 0.044715 is. With more than the
# upper bound it came from a formula in double precision. In between it was typed or was a float32.
_TYPED_DIGITS = range(7, 14)
# A factor this near to one, such as 1 - lr * weight_decay, has its digits from the subtraction.
_NEAR_ONE = 1e-3


class Loose(NamedTuple):
    """One side's values that are known only to their last place."""

    # Stored tensors, by `Node.bits`.
    tensors: frozenset[int]
    scalars: frozenset[float]


def find_loose(sides: Sides, accounted_for: tuple[set[str], set[str]]) -> tuple[Loose, Loose]:
    alone = [
        [runs.exact.nodes[index] for index in one_sided(runs, other, accounted_for[runs.side])]
        for runs, other in (sides, sides[::-1])
    ]
    regrouped = _regrouped(alone[0], alone[1]) | _regrouped(alone[1], alone[0])
    numbers = [set(scalars(runs.exact.nodes)) for runs in sides]
    reference, candidate = (
        Loose(
            frozenset(node.bits for node in alone[side]) - regrouped,
            frozenset(filter(_was_rounded, numbers[side] - numbers[1 - side])),
        )
        for side in (0, 1)
    )
    return reference, candidate


def one_sided(runs: Observed, other: Observed, accounted_for: set[str]) -> list[int]:
    """Nodes of stored floats whose values the other side does not hold."""
    nodes = runs.exact.nodes
    known = {node.bits for node in other.exact.nodes if node.origin.stored}
    known_otherwise = accounted_for | set(runs.request.exact_overrides)
    stored = [index for index, node in enumerate(nodes) if node.origin.stored]
    tables = other.request.stored_bits
    sources = copies(runs, stored) if tables else {}
    shared = {source for index, source in sources.items() if nodes[index].bits in tables}
    return [
        index
        for index in stored
        if (node := nodes[index]).origin is not Origin.INPUT and node.precision.rounds
        if not (node.bits in known or {node.name, node.bits} & known_otherwise or index in shared)
    ]


def copies(runs: Observed, sources: list[int]) -> dict[int, int]:
    """Nodes that are a source, or slices or copies of one -> that source."""
    found = {index: index for index in sources}
    for index, node in enumerate(runs.exact.nodes):
        moved = node.origin in (Origin.VIEW, Origin.MOVED)
        if moved and node.parents and node.parents[0] in found:
            found[index] = found[node.parents[0]]
    return found


def scalars(nodes: list[Node]) -> Iterator[float]:
    for node in nodes:
        if not node.origin.stored:
            yield from (v for _, v in node.settings if isinstance(v, float) and math.isfinite(v))


def _regrouped(wholes: list[Node], parts: list[Node]) -> set[int]:
    """Values that were only regrouped, as in an interleaved QKV, are exact."""
    named = {str(at): node for at, node in enumerate(parts)}
    index, found = SumIndex(named), set[int]()
    for whole in wholes:
        for names, _ in itertools.islice(index.runs(whole), 1):
            found |= {whole.bits, *(named[name].bits for name in names)}
    return found


def _was_rounded(value: float) -> bool:
    def digits(number: float) -> int:
        mantissa, _ = np.format_float_scientific(number, trim="-").split("e")
        return len(mantissa.lstrip("-").replace(".", ""))

    def looks_rounded(number: float) -> bool:
        power_of_two = math.frexp(number)[0] in (0.5, -0.5)
        with np.errstate(over="ignore"):
            is_float32 = float(np.float32(number)) == number
        was_float32 = is_float32 and digits(number) >= _TYPED_DIGITS.start
        typed = digits(number) in _TYPED_DIGITS and abs(number - 1) > _NEAR_ONE
        return not power_of_two and (was_float32 or typed)

    if value == round(value) or digits(value) < _TYPED_DIGITS.start:
        return False
    return looks_rounded(value) or looks_rounded(1 / value)
