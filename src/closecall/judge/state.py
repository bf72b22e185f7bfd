"""State that differs before the call: damage, or another way of storing the same model?"""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from closecall.align.names import unwrapped_module
from closecall.align.weights import Match, Relation
from closecall.judge.asks import Inquiry, Traces
from closecall.judge.evidence import Evidence, Shadow
from closecall.judge.observed import with_exact_run
from closecall.judge.rulings import rule_on_maths
from closecall.types.finding import Verdict
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Trace

Overrides = dict[str | int, Tensor]

_ROUNDED = {REFERENCE: Relation.REFERENCE_ROUNDED, CANDIDATE: Relation.CANDIDATE_ROUNDED}


def finer_values(side: int, matches: Sequence[Match], traces: Traces) -> Overrides:
    """Where a side holds the other's weights rounded, its shadow starts from the unrounded ones."""
    overrides: Overrides = {}
    for match in matches:
        if match.relation is _ROUNDED[side]:
            values = match.sides[1 - side].join(traces[1 - side].state.tensors.__getitem__)
            overrides.update(match.sides[side].split(values))
    return _with_aliases(overrides, traces[side])


def find_damage(evidence: Evidence) -> Inquiry[Evidence]:
    """Marks the unequal tensors that the candidate's code does not make up for.

    Give the candidate the reference's values. If the sides then agree, their code is the same and
    the state is to blame. If not, its code may expect other values: a merged or transposed weight.
    """
    reference, candidate = evidence.sides
    unequal = [match for match in evidence.pairing.matches if not match.settled]
    read = {node.name for node in candidate.exact.nodes if node.origin.stored}
    damaged, swappable = [], []
    swaps: Overrides = {}
    for match in unequal:
        (original_name,), (name,) = match.sides[REFERENCE].names, match.sides[CANDIDATE].names
        original, held = (
            reference.plain.state.tensors[original_name],
            candidate.plain.state.tensors[name],
        )
        aliases = next((tie for tie in candidate.plain.state.ties if name in tie), (name,))
        if not read & set(aliases):
            damaged.append(match)
        elif not is_float(held):
            # Levels may have been shifted from int8 to uint8, or transposed with their op.
            same_form = (original.shape, original.dtype) == (held.shape, held.dtype)
            damaged += [match] * (same_form and not match.suspect)
        elif original.shape == held.shape:
            swappable.append(match)
            swaps[name] = original
    if swappable:
        overrides = {**candidate.request.exact_overrides, **_with_aliases(swaps, candidate.plain)}
        swapped = yield from with_exact_run(
            candidate, "with the reference's state", exact_overrides=overrides
        )
        trial = Evidence(evidence.pairing, (reference, swapped), damaged=tuple(swappable))
        own_results = {match.sides for match in swappable}
        pairs = [
            pair
            for pair in evidence.pairing.pairs
            if pair.sides not in own_results and trial.weaker_shadow(pair) is not Shadow.MISSING
        ]
        if not (yield from rule_on_maths(trial, pairs)).ruled(Verdict.DIFFERENT):
            damaged += swappable
    return dataclasses.replace(evidence, damaged=tuple(m for m in unequal if m in damaged))


def lost_ties(matches: Sequence[Match], traces: Traces) -> list[tuple[int, tuple[str, ...]]]:
    """Groups of names, in the reference's terms, that are one tensor on one side only."""
    single = [match for match in matches if match.is_single]
    found = []
    for side, trace in enumerate(traces):
        across = {match.sides[side].names[0]: match.sides[1 - side].names[0] for match in single}
        other = {name: tie for tie in traces[1 - side].state.ties for name in tie}
        for tie in trace.state.ties:
            paired = [name for name in tie if name in across]
            if len({other.get(across[name], across[name]) for name in paired}) > 1:
                names = paired if side == REFERENCE else map(across.__getitem__, paired)
                found.append((side, tuple(names)))
    return found


def unlike_modes(traces: Traces) -> dict[str, bool]:
    """Modules that train on one side only -> whether that side is the reference."""
    reference, candidate = (
        {unwrapped_module(name): mode for name, mode in trace.state.training.items()}
        for trace in traces
    )
    return {name: mode for name, mode in reference.items() if candidate.get(name, mode) != mode}


def _with_aliases(overrides: Overrides, trace: Trace) -> Overrides:
    for tie in trace.state.ties:
        if given := [name for name in tie if name in overrides]:
            overrides.update(dict.fromkeys(tie, overrides[given[0]]))
    return overrides
