"""Constants that only one side has: stored tables, folded weights and typed digits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.align.results import Pairing
from closecall.align.weights import Relation, relate
from closecall.judge.asks import Observed
from closecall.judge.evidence import Sides
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE

# With fewer digits than this a number is meant as it stands, as 0.044715 is. With more than the
# upper bound it came from a formula in double precision. In between it was typed or was a float32.
_TYPED_DIGITS = range(7, 14)
_COMMON_NUMBERS = (2, 3, 6, math.pi, 2 * math.pi, 2 / math.pi, math.pi / 4, math.log(2), 0.044715)
_POWERS = (1, -1, 0.5, -0.5, 0.25, -0.25)


def one_sided(sides: Sides, side: int, pairing: Pairing) -> list[int]:
    """Nodes of stored floats whose values the other side does not hold."""
    runs, other = sides[side], sides[1 - side]
    theirs = {node.bits for node in other.exact.nodes if node.origin.stored}
    given = pairing.linked(side, settled=True) | set(runs.request.exact_overrides)
    alone = [
        index
        for index, node in enumerate(runs.exact.nodes)
        if node.origin in (Origin.PARAMETER, Origin.CONSTANT)
        and node.roundoff
        and not ({node.bits} & theirs or {node.name, node.bits} & given)
    ]
    shared = _sources_of(runs, other.request.stored_bits)
    return [index for index in alone if index not in shared]


def loose_constants(sides: Sides, pairing: Pairing) -> tuple[frozenset[int], frozenset[int]]:
    """By `Node.bits`. Values that were only regrouped, as in an interleaved QKV, are exact."""
    nodes = [[sides[s].exact.nodes[i] for i in one_sided(sides, s, pairing)] for s in (0, 1)]
    regrouped: set[int] = set()
    for wholes, parts in (nodes, nodes[::-1]):
        hashes = {node.bits for node in wholes}
        for rank in {len(node.shape) for node in parts}:
            alike = [node.bits for node in parts if len(node.shape) == rank]
            for group in (alike[i : i + n] for n in (2, 3, 4) for i in range(len(alike))):
                if (total := sum(group) % 2**64) in hashes:
                    regrouped |= {total, *group}
    first, second = (frozenset(node.bits for node in found) - regrouped for found in nodes)
    return first, second


def loose_scalars(sides: Sides) -> tuple[frozenset[float], frozenset[float]]:
    ours, theirs = (set(_scalars(runs.exact.nodes)) for runs in sides)
    return frozenset(filter(_inexact, ours - theirs)), frozenset(filter(_inexact, theirs - ours))


def reconciling_changes(sides: Sides, side: int, pairing: Pairing) -> dict[str, Any]:
    """Changes to a side's request under which both shadows start from the same constants."""
    runs, other = sides[side], sides[1 - side]
    changes: dict[str, Any] = {}
    stored = set(_stored_values(other, one_sided(sides, 1 - side, pairing)))
    computed = {n.bits for n in runs.exact.nodes if n.error and not n.origin.stored}
    if tables := stored & computed:
        changes["stored_bits"] = frozenset(tables)
    finer = [*other.exact.constants.values()]
    finer += [
        torch.tensor(x, dtype=torch.float64, device="cpu") for x in set(_scalars(other.exact.nodes))
    ]
    seeds: dict[str | int, Tensor] = {}
    for index in one_sided(sides, side, pairing):
        node = runs.exact.nodes[index]
        ours = runs.exact.constants.get(node.bits)
        if ours is None or node.name in pairing.linked(side):
            continue
        for theirs in finer:
            if theirs.numel() != ours.numel() or theirs.dtype == ours.dtype:
                continue
            # A single round number is the rounding of all its neighbours.
            detours = side == CANDIDATE and ours.numel() > 1
            relation = relate(theirs.reshape(ours.shape), ours, detours=detours)
            if relation is Relation.CANDIDATE_ROUNDED:
                seeds[node.bits] = theirs
        single = ours.numel() == 1 and ours.dtype is torch.float32
        if single and node.bits not in seeds and (meant := _formula(float(ours), other)):
            seeds[node.bits] = torch.tensor(meant, dtype=torch.float64, device="cpu")
    if seeds:
        changes["exact_overrides"] = {**runs.request.exact_overrides, **seeds}
    return changes


def _formula(value: float, other: Observed) -> float | None:
    """What a float32 stands for, if the other side hides it inside a fused op: an export spells
    out GELU's and attention's constants. Another formula fits by chance once in ten thousand."""
    lengths = {length for node in other.exact.nodes for length in node.shape[-1:] if length}
    for base in (*_COMMON_NUMBERS, *set(_scalars(other.exact.nodes)), *lengths):
        for power in _POWERS if 1e-30 < abs(base) < 1e30 else ():
            guess = math.copysign(abs(base) ** power, value)
            if float(np.float32(guess)) == value and guess != value:
                return guess
    return None


def _copies(runs: Observed, sources: list[int]) -> dict[int, int]:
    """Nodes that are slices or copies of a source -> that source."""
    found = {index: index for index in sources}
    for index, node in enumerate(runs.exact.nodes):
        moved = node.origin in (Origin.VIEW, Origin.MOVED)
        if moved and node.parents and node.parents[0] in found:
            found[index] = found[node.parents[0]]
    return found


def _stored_values(runs: Observed, sources: list[int]) -> Iterator[int]:
    nodes = runs.exact.nodes
    return (nodes[i].bits for i in _copies(runs, sources) if not nodes[i].error and nodes[i].bits)


def _sources_of(runs: Observed, bits: frozenset[int]) -> set[int]:
    nodes = runs.exact.nodes
    sources = [index for index, node in enumerate(nodes) if node.origin.stored] if bits else []
    return {source for index, source in _copies(runs, sources).items() if nodes[index].bits in bits}


def _scalars(nodes: list[Node]) -> Iterator[float]:
    for node in nodes:
        if not node.origin.stored:
            yield from (v for _, v in node.settings if isinstance(v, float) and math.isfinite(v))


def _inexact(value: float) -> bool:
    def digits(number: float) -> int:
        return len(
            np.format_float_scientific(number, trim="-").split("e")[0].lstrip("-").replace(".", "")
        )

    def rounded(number: float) -> bool:
        power_of_two = math.frexp(number)[0] in (0.5, -0.5)
        with np.errstate(over="ignore"):
            was_float32 = (
                float(np.float32(number)) == number and digits(number) >= _TYPED_DIGITS.start
            )
        return not power_of_two and (was_float32 or digits(number) in _TYPED_DIGITS)

    if value == round(value) or digits(value) < _TYPED_DIGITS.start:
        return False
    return rounded(value) or rounded(1 / value)
