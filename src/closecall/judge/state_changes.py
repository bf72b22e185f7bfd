"""State that differs before the call: damage, or another way of storing the same model?"""

from collections.abc import Sequence

from torch import Tensor

from closecall.align.names import unwrapped_module
from closecall.align.weights import Match, Relation
from closecall.judge.asks import Inquiry, again
from closecall.judge.evidence import Evidence
from closecall.judge.maths import judge_maths
from closecall.types.finding import Verdict
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Trace

_ROUNDED = {REFERENCE: Relation.REFERENCE_ROUNDED, CANDIDATE: Relation.CANDIDATE_ROUNDED}


def finer_values(
    side: int, matches: list[Match], traces: tuple[Trace, Trace]
) -> dict[str | int, Tensor]:
    """Where a side holds the other's weights rounded, its shadow starts from the unrounded ones."""
    seeds: dict[str | int, Tensor] = {}
    for match in matches:
        if match.relation is _ROUNDED[side]:
            values = match.sides[1 - side].join(traces[1 - side].state.tensors.__getitem__)
            seeds.update(match.sides[side].split(values, traces[side].state.tensors))
    return _with_aliases(seeds, traces[side])


def _with_aliases(seeds: dict[str | int, Tensor], trace: Trace) -> dict[str | int, Tensor]:
    for tie in trace.state.ties:
        if seeded := [name for name in tie if name in seeds]:
            seeds.update(dict.fromkeys(tie, seeds[seeded[0]]))
    return seeds


def damaged_links(evidence: Evidence) -> Inquiry[list[Match]]:
    """Unequal tensors that the candidate's code does not make up for.

    Give the candidate the reference's values. If the sides then agree, their code is the same and
    the state is to blame. If not, its code may expect other values: a merged or transposed weight.
    """
    reference, candidate = evidence.sides
    unequal = [match for match in evidence.pairing.matches if not match.settled]
    ours, theirs = candidate.plain.state.tensors, reference.plain.state.tensors
    swappable: dict[Match, Tensor] = {}
    damaged = []
    read = {node.name for node in candidate.exact.nodes if node.origin.stored}
    for match in unequal:
        (name,), (own,) = match.sides[REFERENCE].names, match.sides[CANDIDATE].names
        aliases = next((tie for tie in candidate.plain.state.ties if own in tie), (own,))
        if not read & set(aliases) or (
            theirs[name].shape == ours[own].shape and not is_float(ours[own])
        ):
            damaged.append(match)
        elif theirs[name].shape == ours[own].shape:
            swappable[match] = theirs[name]
    if swappable:
        swaps: dict[str | int, Tensor] = {
            match.sides[CANDIDATE].names[0]: t for match, t in swappable.items()
        }
        seeds = {**candidate.request.exact_overrides, **_with_aliases(swaps, candidate.plain)}
        swapped = yield from again(candidate, "with the reference's state", exact_overrides=seeds)
        trial = Evidence(evidence.pairing.settling(swappable), (reference, swapped))
        turned = {match.sides for match in swappable}
        pairs = [pair for pair in evidence.pairing.pairs if pair.sides not in turned]
        seen = [p for p in pairs if not trial.unshadowed(p)]
        yield from judge_maths(trial, seen)
        if not trial.ruled(Verdict.DIFFERENT):
            damaged += swappable
    return [match for match in unequal if match in damaged]


def lost_ties(matches: list[Match], traces: Sequence[Trace]) -> list[tuple[int, tuple[str, ...]]]:
    """Groups of names, in the reference's terms, that are one tensor on one side only."""
    matches = [match for match in matches if all(len(s.names) == 1 for s in match.sides)]
    found = []
    for side, trace in enumerate(traces):
        across = {match.sides[side].names[0]: match.sides[1 - side].names[0] for match in matches}
        other = {name: tie for tie in traces[1 - side].state.ties for name in tie}
        for tie in trace.state.ties:
            paired = [name for name in tie if name in across]
            if len({other.get(across[name], across[name]) for name in paired}) > 1:
                found.append(
                    (side, tuple(paired if side == REFERENCE else map(across.__getitem__, paired)))
                )
    return found


def unlike_modes(traces: Sequence[Trace]) -> dict[str, bool]:
    """Modules that train on one side only -> whether that side is the reference."""
    theirs, ours = (
        {unwrapped_module(name): mode for name, mode in trace.state.training.items()}
        for trace in traces
    )
    return {name: mode for name, mode in theirs.items() if ours.get(name, mode) != mode}
