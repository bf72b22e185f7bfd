"""Activation patching: put the reference's value in at the culprit, and run on from there."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from closecall.align.results import Pair
from closecall.align.structure import NodePair, base_of, is_copy
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location.divergence import Divergence
from closecall.judge.location.spans import Span, Spans, squeezed
from closecall.judge.observed import Observed
from closecall.measure import sizes
from closecall.types.errors import SideError
from closecall.types.graph import Node, Origin
from closecall.types.precision import EQUAL_IN_FLOAT64
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Inspection, Kind, Trace, Watch

# What one side may hand back from a run: 256 MB in float64.
MOST_KEPT = 2**25
_PURPOSE = "with the reference's value"


class Patched(NamedTuple):
    # Each side's exact values at the nodes that were asked for, before any patch.
    values: tuple[Mapping[int, Tensor], Mapping[int, Tensor]]
    # With the patched run for the candidate's exact one. None if nothing could be put in.
    evidence: Evidence | None = None
    patches: tuple[NodePair, ...] = ()
    # For each side, what the later runs of the culprit's line read. A patch hides a fault in those.
    later_inputs: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    later_inputs_agree: bool = True


def inspected(
    runs: Observed,
    pairs: list[Pair],
    purpose: str,
    inspection: Inspection,
    *,
    fingerprints: bool = False,
) -> Inquiry[Trace | None]:
    """One more run. None if it fails, or takes other ops than the run whose nodes are meant."""
    try:
        trace = yield runs.ask(
            purpose,
            watch=Watch.EXACT,
            backward=any(pair.kind is Kind.GRADIENT for pair in pairs),
            fingerprints=fingerprints,
            inspection=inspection,
            shared=runs.shared and runs.shared.left_over(),
        )
    except SideError:
        return None
    known = runs.exact.nodes
    same = all(
        (trace.nodes[i].op, trace.nodes[i].shape) == (known[i].op, known[i].shape)
        for i in trace.kept
    )
    return trace if same and trace.kept.keys() == inspection.keep else None


def patch(
    evidence: Evidence, pairs: list[Pair], found: Divergence, spans: Spans, wanted: list[NodePair]
) -> Inquiry[Patched | None]:
    """Two short runs: the reference's gives its values, and the candidate's is given them."""
    assert found.span is not None
    nodes = evidence.alignment.nodes
    repeats = spans.repeats(found.span)
    targets = [t for pair in repeats for t in _targets(nodes, spans, spans.at(pair), found)]
    patches = _affordable(nodes, targets if _targets(nodes, spans, found.span, found) else [])
    wanted = _affordable(nodes, wanted)
    if not (patches or wanted):
        return None
    reference, candidate = evidence.sides
    keep = frozenset(pair[REFERENCE] for pair in (*wanted, *patches))
    source = yield from inspected(reference, pairs, "its values at the culprit", Inspection(keep))
    if source is None:
        return None
    values = {c: source.kept[r].reshape(nodes[CANDIDATE][c].shape) for r, c in patches}
    later = _later_inputs(nodes, found, found.span, repeats[1:]) if patches else ((), ())
    checked = [
        index
        for index, _ in _affordable((nodes[CANDIDATE],) * 2, [(i, i) for i in later[CANDIDATE]])
    ]
    keep = frozenset((*(pair[CANDIDATE] for pair in wanted), *checked))
    trace = yield from inspected(candidate, pairs, _PURPOSE, Inspection(keep, patches=values))
    if trace is None:
        return None
    kept, known = (source.kept, trace.kept), candidate.exact.nodes
    if not (
        patches and all(c < len(trace.nodes) and trace.nodes[c].op == known[c].op for c in values)
    ):
        return Patched(kept)
    due = [nodes[REFERENCE][index].fingerprint.energy for index in later[REFERENCE]]
    energies = (sizes.norm(sizes.wide(trace.kept[index])) ** 2 for index in checked)
    agree = len(checked) == len(set(later[CANDIDATE])) and all(
        any(math.isclose(energy, other, rel_tol=EQUAL_IN_FLOAT64) for other in due)
        for energy in energies
    )
    return Patched(kept, _with_exact_run(evidence, trace), tuple(patches), later, agree)


def with_fingerprints(
    evidence: Evidence, pairs: list[Pair], result: Patched
) -> Inquiry[Evidence | None]:
    """The patched run again, measured so that the next fault can be located in it."""
    nodes = evidence.alignment.nodes[CANDIDATE]
    values = {c: result.values[REFERENCE][r].reshape(nodes[c].shape) for r, c in result.patches}
    inspection = Inspection(frozenset(), patches=values)
    runs = evidence.sides[CANDIDATE]
    trace = yield from inspected(runs, pairs, _PURPOSE, inspection, fingerprints=True)
    return None if trace is None else _with_exact_run(evidence, trace)


def _with_exact_run(evidence: Evidence, trace: Trace) -> Evidence:
    reference, candidate = evidence.sides
    return dataclasses.replace(
        evidence, sides=(reference, dataclasses.replace(candidate, exact=trace))
    )


def _later_inputs(
    nodes: tuple[list[Node], list[Node]], found: Divergence, span: Span, repeats: list[NodePair]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    steps = list(found.steps)
    for side, own in enumerate(found.steps):
        if not own:
            # The patch lies on the value that the other side goes on from, so look behind that.
            steps[side] = (base_of(nodes[side], span.ends[side]),)
            other = nodes[1 - side]
            starts = {base_of(other, p) for index in steps[1 - side] for p in other[index].parents}
            steps[1 - side] += tuple(starts)
    reference, candidate = (
        _inputs(nodes[side], steps[side], [pair[side] for pair in repeats])
        for side in (REFERENCE, CANDIDATE)
    )
    return reference, candidate


def _targets(
    nodes: tuple[list[Node], list[Node]], spans: Spans, span: Span, found: Divergence
) -> list[NodePair]:
    """A right value may have other readers, so where a step is left out, the next op is patched."""
    if span.comparable is None:
        return []
    own, index = nodes[CANDIDATE], span.comparable[CANDIDATE]
    is_wrong = any(own[step].origin is not Origin.VIEW for step in found.steps[CANDIDATE])
    writable = not own[base_of(own, index)].origin.stored and 0 not in own[index].strides
    is_wrong = is_wrong or _read_only_by(nodes[REFERENCE], found.steps[REFERENCE])
    pairs = [span.comparable] if is_wrong and writable else spans.readers(span.ends)
    return [
        (r, c)
        for r, c in pairs
        if squeezed(nodes[REFERENCE][r].shape) == squeezed(own[c].shape)
        if not own[base_of(own, c)].origin.stored
        if (r, c) == span.comparable or own[c].origin is not Origin.VIEW
    ]


def _read_only_by(nodes: list[Node], steps: tuple[int, ...]) -> bool:
    """Whether nothing else in their pass reads the data that these steps start from."""
    own = set(steps)
    starts = (parent for index in steps for parent in nodes[index].parents if parent not in own)
    data = {base_of(nodes, index) for index in starts if nodes[index].from_input}
    return bool(steps) and not any(
        base_of(nodes, parent) in data
        for index, node in enumerate(nodes)
        if index not in own and node.origin is not Origin.VIEW
        if node.place.phase == nodes[steps[-1]].place.phase
        for parent in node.parents
    )


def _affordable(nodes: tuple[list[Node], list[Node]], pairs: list[NodePair]) -> list[NodePair]:
    room, chosen = MOST_KEPT, []
    for pair in dict.fromkeys(pairs):
        room -= max(own[index].fingerprint.numel for own, index in zip(nodes, pair, strict=True))
        if room >= 0:
            chosen.append(pair)
    return chosen


def _inputs(nodes: list[Node], steps: tuple[int, ...], ends: list[int]) -> tuple[int, ...]:
    """What the lines of `steps` read, in their runs that lead to `ends`."""
    lines = {(nodes[index].place.source, nodes[index].op) for index in steps}
    inputs = []
    for end in ends:
        seen, pending = {end}, [end]
        while pending:
            node = nodes[index := pending.pop()]
            repeated = (node.place.source, node.op) in lines and len(seen) <= 2 * len(steps) + 1
            if repeated or node.origin is Origin.VIEW or is_copy(nodes, index):
                pending += (parent for parent in node.parents if parent not in seen)
                seen.update(node.parents)
            elif node.live and not node.origin.stored:
                inputs.append(index)
    return tuple(inputs)
