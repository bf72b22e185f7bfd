"""State that differs before the call: damage, or another way of storing the same model?"""

from collections.abc import Sequence

from torch import Tensor

from closecall.judge.asks import CANDIDATE, REFERENCE, Inquiry, again
from closecall.judge.evidence import Evidence
from closecall.judge.links import Link, Relation
from closecall.judge.maths import judge_maths
from closecall.judge.names import unwrapped_module
from closecall.model.dtypes import is_float
from closecall.model.finding import Verdict
from closecall.model.trace import Trace

_ROUNDED = {REFERENCE: Relation.REFERENCE_ROUNDED, CANDIDATE: Relation.CANDIDATE_ROUNDED}


def finer_values(
    side: int, links: list[Link], traces: tuple[Trace, Trace]
) -> dict[str | int, Tensor]:
    """Where a side holds the other's weights rounded, its shadow starts from the unrounded ones."""
    seeds: dict[str | int, Tensor] = {}
    for link in links:
        if link.relation is _ROUNDED[side]:
            values = link.sides[1 - side].join(traces[1 - side].state.tensors.__getitem__)
            seeds.update(link.sides[side].split(values, traces[side].state.tensors))
    return _with_aliases(seeds, traces[side])


def _with_aliases(seeds: dict[str | int, Tensor], trace: Trace) -> dict[str | int, Tensor]:
    for tie in trace.state.ties:
        if seeded := [name for name in tie if name in seeds]:
            seeds.update(dict.fromkeys(tie, seeds[seeded[0]]))
    return seeds


def damaged_links(evidence: Evidence) -> Inquiry[list[Link]]:
    """Unequal tensors that the candidate's code does not make up for.

    Give the candidate the reference's values. If the sides then agree, their code is the same and
    the state is to blame. If not, its code may expect other values: a merged or transposed weight.
    """
    reference, candidate = evidence.sides
    unequal = [link for link in evidence.pairing.links if not link.settled]
    ours, theirs = candidate.plain.state.tensors, reference.plain.state.tensors
    swappable: dict[Link, Tensor] = {}
    damaged = []
    read = {node.name for node in candidate.exact.nodes if node.origin.stored}
    for link in unequal:
        (name,), (own,) = link.sides[REFERENCE].names, link.sides[CANDIDATE].names
        aliases = next((tie for tie in candidate.plain.state.ties if own in tie), (own,))
        if not read & set(aliases) or (
            theirs[name].shape == ours[own].shape and not is_float(ours[own])
        ):
            damaged.append(link)
        elif theirs[name].shape == ours[own].shape:
            swappable[link] = theirs[name]
    if swappable:
        swaps: dict[str | int, Tensor] = {
            link.sides[CANDIDATE].names[0]: t for link, t in swappable.items()
        }
        seeds = {**candidate.request.seeds, **_with_aliases(swaps, candidate.plain)}
        swapped = yield from again(candidate, "with the reference's state", seeds=seeds)
        trial = Evidence(evidence.pairing.settling(swappable), (reference, swapped))
        turned = {link.sides for link in swappable}
        pairs = [pair for pair in evidence.pairing.pairs if pair.sides not in turned]
        seen = [p for p in pairs if not trial.unshadowed(p)]
        yield from judge_maths(trial, seen)
        if not trial.ruled(Verdict.DIFFERENT):
            damaged += swappable
    return [link for link in unequal if link in damaged]


def lost_ties(links: list[Link], traces: Sequence[Trace]) -> list[tuple[int, tuple[str, ...]]]:
    """Groups of names, in the reference's terms, that are one tensor on one side only."""
    links = [link for link in links if all(len(s.names) == 1 for s in link.sides)]
    found = []
    for side, trace in enumerate(traces):
        across = {link.sides[side].names[0]: link.sides[1 - side].names[0] for link in links}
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
