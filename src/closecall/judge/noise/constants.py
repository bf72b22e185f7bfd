"""Constants that only one side has. Their rounding is in one shadow and not in the other."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.align.results import Pair
from closecall.align.weights import Relation, relate
from closecall.judge import constants
from closecall.judge.evidence import Evidence
from closecall.judge.exact import EXACT
from closecall.judge.moves import Rerun
from closecall.judge.noise.source import Perturbed, Removed
from closecall.judge.observed import Observed
from closecall.types.roles import CANDIDATE
from closecall.types.trace import Perturbation, Watch

_COMMON_NUMBERS = (2, 3, 6, math.pi, 2 * math.pi, 2 / math.pi, math.pi / 4, math.log(2), 0.044715)
_POWERS = (1, -1, 0.5, -0.5, 0.25, -0.25)


def _shared(evidence: Evidence, side: int) -> dict[str, Any]:
    """Changes to a side's request under which both shadows start from the same constants."""
    runs, other = evidence.sides[side], evidence.sides[1 - side]
    changes: dict[str, Any] = {}
    others_own = constants.one_sided(other, runs, evidence.accounted_for(other.side))
    stored = {
        node.bits
        for node in map(other.exact.nodes.__getitem__, constants.copies(other, others_own))
        if node.bits and not node.error
    }
    computed = {node.bits for node in runs.exact.nodes if node.error and not node.origin.stored}
    if tables := stored & computed:
        changes["stored_bits"] = frozenset(tables)
    if overrides := _finer_constants(evidence, runs, other):
        changes["exact_overrides"] = {**runs.request.exact_overrides, **overrides}
    return changes


def _finer_constants(
    evidence: Evidence, runs: Observed, other: Observed
) -> dict[str | int, Tensor]:
    """By `Node.bits`: the unrounded value of a constant, if the other side has it."""
    numbers = set(constants.scalars(other.exact.nodes))
    finer = [*other.exact.constants.values(), *map(_as_tensor, numbers)]
    matched, overrides = evidence.pairing.matched(runs.side), dict[str | int, Tensor]()
    for index in constants.one_sided(runs, other, evidence.accounted_for(runs.side)):
        node = runs.exact.nodes[index]
        rounded = runs.exact.constants.get(node.bits)
        if rounded is None or node.name in matched:
            continue
        # A single round number is the rounding of all its neighbours.
        detours = runs.side == CANDIDATE and rounded.numel() > 1
        for original in finer:
            if original.numel() == rounded.numel() and original.dtype != rounded.dtype:
                relation = relate(original.reshape(rounded.shape), rounded, detours=detours)
                if relation is Relation.CANDIDATE_ROUNDED:
                    overrides[node.bits] = original
        single = rounded.numel() == 1 and rounded.dtype is torch.float32
        if single and node.bits not in overrides and (meant := _formula(float(rounded), other)):
            overrides[node.bits] = _as_tensor(meant)
    return overrides


def _as_tensor(number: float) -> Tensor:
    return torch.tensor(number, dtype=torch.float64, device="cpu")


def _formula(value: float, other: Observed) -> float | None:
    """What a float32 stands for, if the other side hides it inside a fused op.

    An export spells out GELU's and attention's constants. Another formula fits by chance once in
    ten thousand.
    """
    lengths = {length for node in other.exact.nodes for length in node.shape[-1:] if length}
    for base in (*_COMMON_NUMBERS, *set(constants.scalars(other.exact.nodes)), *lengths):
        for power in _POWERS if 1e-30 < abs(base) < 1e30 else ():
            guess = math.copysign(abs(base) ** power, value)
            if float(np.float32(guess)) == value and guess != value:
                return guess
    return None


def _last_places(evidence: Evidence, failing: list[Pair]) -> list[Rerun]:
    def stores_a_table(runs: Observed) -> bool:
        stored = runs.exact.constants
        loose = evidence.loose[runs.side].tensors
        return any(bits in stored and stored[bits].numel() > 1 for bits in loose)

    reruns = []
    for runs, other in (evidence.sides, evidence.sides[::-1]):
        tensors, scalars = evidence.loose[runs.side]
        # A stored table carries the error that computing it costs the other side.
        tables = stores_a_table(other)
        if tensors or scalars or tables:
            perturbation = Perturbation(constants=tensors, scalars=scalars, tables=tables)
            reruns.append(Rerun(runs, Watch.EXACT, perturbation))
    return reruns


SHARED_CONSTANTS = Removed(name="shared constants", test=EXACT, changes=_shared)
ROUNDED_CONSTANTS = Perturbed(
    name="constants",
    test=EXACT,
    reruns=_last_places,
    # Weights that were folded in their own dtype are rounded several times over, and reach 1.4.
    harmless=1.7,
    certain=3,
    undecided="the gap is {:.1f} times what rounding the constants that only one side has would "
    "give: a small bug, or constants that were rounded several times",
    note="constants that only one side has (folded weights, tables or typed digits) are known "
    "only to their last place, and that sets the limit",
)
