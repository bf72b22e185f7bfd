"""Placing and explaining other maths, with a closer look where both sides can be run again."""

import dataclasses

from closecall.align.elements import Containment, can_be_contained, find_containment
from closecall.align.results import Pair
from closecall.align.structure import NodePair
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location import causes, other_sizes, relations
from closecall.judge.location.culprits import Blame
from closecall.judge.location.descriptions import described, writer
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.location.fused_ops import FusedOp, fused_op, uncleared_steps
from closecall.judge.location.op_words import is_elementwise
from closecall.judge.location.patching import (
    MOST_KEPT,
    Patched,
    inspected,
    patch,
)
from closecall.judge.location.proofs import outcome
from closecall.judge.location.spans import Spans
from closecall.judge.location.suspects import only_moves
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Capability, Inspection, Kind

# Sorting more elements than this takes over a second. Larger runs are sampled.
_MOST_COMPARED = MOST_KEPT // 8


def can_look_closer(evidence: Evidence) -> bool:
    """Nodes of several ranks are numbered otherwise than in the runs that make them."""
    return evidence.can(Capability.RERUNS) and not any(run.ranks for run in evidence.plain)


def with_other_sizes(
    evidence: Evidence, pairs: list[Pair], found: Divergence
) -> Inquiry[tuple[Containment, Containment] | None]:
    """Which values are right but padded or in chunks. None where the sizes give no such doubt."""
    nodes = evidence.alignment.nodes
    if not (can_look_closer(evidence) and _sizes_differ(evidence, found)):
        return None
    backward = any(pair.kind is Kind.GRADIENT for pair in pairs)
    wanted = [
        frozenset(
            index
            for index, node in enumerate(own[: _end_of_pass(runs.exact.cotangents, backward)])
            if can_be_contained(node)
        )
        for own, runs in zip(nodes, evidence.sides, strict=True)
    ]
    most = max(
        sum(own[i].fingerprint.numel for i in keep) for own, keep in zip(nodes, wanted, strict=True)
    )
    kept = []
    for runs, keep in zip(evidence.sides, wanted, strict=True):
        inspection = Inspection(keep, share=_MOST_COMPARED / max(most, 1))
        if (trace := (yield from inspected(runs, pairs, "single elements", inspection))) is None:
            return None
        kept.append(trace.kept)
    return find_containment(nodes, (kept[REFERENCE], kept[CANDIDATE]))


def explained(
    evidence: Evidence, pairs: list[Pair], found: Divergence, blame: Blame
) -> Inquiry[Blame]:
    """The blame, with what the two values and a patched run add to it."""
    try:
        return (yield from _explained(evidence, pairs, found, blame))
    except RuntimeError as error:
        # Torch can run out of memory, or lack a kernel for a dtype. The verdict stands without.
        note = f"the values at the culprit could not be examined ({str(error).splitlines()[0]})"
        return dataclasses.replace(blame, notes=(*blame.notes, note))


def _explained(
    evidence: Evidence, pairs: list[Pair], found: Divergence, blame: Blame
) -> Inquiry[Blame]:
    if not (found.span and blame.explanation and can_look_closer(evidence)):
        return blame
    ends = found.span.comparable or found.span.ends
    operands = _operands(evidence, found)
    wanted = [ends, *operands]
    if fused := fused_op(evidence.alignment, found):
        parents = evidence.alignment.nodes[fused.side][fused.node].parents
        wanted += ((ends[REFERENCE], p) if fused.side else (p, ends[CANDIDATE]) for p in parents)
    result = yield from patch(evidence, pairs, found, Spans(evidence.alignment), wanted)
    if result is None:
        return blame
    if fused:
        blame = _inside(evidence, pairs, found, fused, result) or blame
    assert blame.explanation is not None
    cause = (
        None if blame.cause == causes.side_by_side(blame.explanation.computations) else blame.cause
    )
    known = causes.known_from(found, cause)
    measured = _of_operands(evidence, found, operands, result, known)
    measured = measured or _of_values(found, ends, result, known)
    proof, next_fault = yield from outcome(evidence, pairs, found, result)
    explanation = dataclasses.replace(blame.explanation, proof=proof, next_fault=next_fault)
    runs = sorted(c for r, c in evidence.alignment.by_structure if r == found.span.ends[REFERENCE])
    nodes = evidence.alignment.nodes[CANDIDATE]
    runs = [
        index
        for index in runs
        if nodes[index].place == found.node.place and nodes[index].op == found.node.op
    ]
    if measured and found.span.ends[CANDIDATE] in runs[1:]:
        turn = runs.index(found.span.ends[CANDIDATE]) + 1
        measured = f"in chunk {turn} of {len(runs)}, {measured}"
    cause = "; ".join(filter(None, (cause, measured))) or blame.cause
    return dataclasses.replace(blame, cause=cause, explanation=explanation)


def _inside(
    evidence: Evidence, pairs: list[Pair], found: Divergence, fused: FusedOp, result: Patched
) -> Blame | None:
    """The blame anew, past the steps that the other side's fused op takes too."""
    if causes.known_from(found, causes.explain(found)) is relations.Known.CHANGE:
        return None
    alignment = evidence.alignment
    if not (steps := uncleared_steps(alignment, found, fused, result.values[fused.side])):
        return None
    if fused.side == REFERENCE:
        found = dataclasses.replace(found, node=steps[0])
    blame = described(evidence, pairs, found)
    if blame.explanation is None:
        return None
    op = alignment.nodes[fused.side][fused.node].op
    cause = causes.beyond_fused(fused.side, op, steps)
    return dataclasses.replace(blame, cause=cause)


def _end_of_pass(cotangents: tuple[int, ...], backward: bool) -> int | None:
    return None if backward or not cotangents else min(cotangents)


def _sizes_differ(evidence: Evidence, found: Divergence) -> bool:
    if found.fault is Fault.REARRANGES:
        return False
    if found.span is None:
        return True
    nodes = evidence.alignment.nodes
    if len({own[i].fingerprint.numel for own, i in zip(nodes, found.span.ends, strict=True)}) > 1:
        return True
    resized, first_sizes = False, set()
    for own, steps in zip(nodes, found.steps, strict=True):
        first = next(
            (i for i in steps if own[i].live and not only_moves(own[i]) and own[i].parents), None
        )
        if first is not None:
            first_sizes.add(own[first].fingerprint.numel)
            resized |= any(_resizes(own, i) for step in steps for i in (step, *own[step].parents))
    return resized and len(first_sizes) > 1


def _resizes(nodes: list[Node], index: int) -> bool:
    """It pads, cuts or joins a value of the data. To expand one adds no element."""
    node = nodes[index]
    if not (only_moves(node) and node.from_input and node.parents):
        return False
    return node.fingerprint.numel != nodes[node.parents[0]].fingerprint.numel


def _operands(evidence: Evidence, found: Divergence) -> list[NodePair]:
    """Where both sides run the same op alike, the difference lies in those."""
    assert found.span is not None
    structure, ends = evidence.alignment.structure, found.span.ends
    reference, candidate = structure.at(ends)
    if found.match is not reference or causes.settings_cause(found):
        return []
    return list(structure.corresponding(ends)) if reference.op == candidate.op else []


def _of_operands(
    evidence: Evidence,
    found: Divergence,
    operands: list[NodePair],
    result: Patched,
    known: relations.Known,
) -> str | None:
    operands = [
        pair
        for pair in operands
        if all(i in own for own, i in zip(result.values, pair, strict=True))
    ]
    values = [(result.values[REFERENCE][r], result.values[CANDIDATE][c]) for r, c in operands]
    names_in = writer(evidence.alignment, found)
    names_in.computations(found.span and found.span.ends, found.node)
    names = [names_in.expression(CANDIDATE, index) for _, index in operands]
    for name, (index, _), (reference, candidate) in zip(names, operands, values, strict=True):
        if reference.shape == candidate.shape and (
            text := relations.relation(reference, candidate, known)
        ):
            if " " in name and " " not in (short := names_in.expression(REFERENCE, index)):
                return f"what the candidate has for {short} {text}"
            return f"the candidate's operand {name} {text}"
    nodes = evidence.alignment.nodes[CANDIDATE]
    computed = [i for i in found.steps[CANDIDATE][:-1] if nodes[i].origin is Origin.COMPUTED]
    # An operand that is computed otherwise may be the fault, whatever the others' sizes.
    return (
        None
        if any(nodes[i].precision.rounds for i in computed)
        else other_sizes.lining_up(names, values, mixes=not is_elementwise(found.node.op))
    )


def _of_values(
    found: Divergence, ends: NodePair, result: Patched, known: relations.Known
) -> str | None:
    assert found.span is not None
    if not all(index in own for own, index in zip(result.values, ends, strict=True)):
        return None
    reference, candidate = (own[index] for own, index in zip(result.values, ends, strict=True))
    if (shape := found.span.shape) is None:
        text = other_sizes.unshared(reference, candidate, known)
    else:
        text = relations.relation(reference.reshape(shape), candidate.reshape(shape), known)
    return text and f"the candidate's value {text}"
