"""Flipped decisions that are no near-ties: rounding has destroyed what they were taken on."""

import dataclasses

from closecall.align.results import Pair
from closecall.judge.accuracy import WITHIN_NOISE, as_if
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location import precision_loss
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.locator import Locator
from closecall.judge.location.loss_origins import origin_of_loss
from closecall.judge.moves import BATCHES, Moves, Rerun
from closecall.measure import sizes
from closecall.types.finding import Verdict
from closecall.types.graph import Node
from closecall.types.precision import is_float
from closecall.types.roles import REFERENCE
from closecall.types.trace import Kind, Perturbation, Watch


def ruined_decision(
    evidence: Evidence, locator: Locator, unequal: list[Pair]
) -> Inquiry[Blame | None]:
    reference, candidate = (runs.nodes for runs in evidence.sides)
    flipped = [
        index
        for index, node in enumerate(candidate)
        if node.flips and node.error and node.place.phase == "forward"
    ]
    if not flipped:
        return None
    # Positions, ids and masks do not depend on the data's noise, so nothing excuses their flips.
    in_tables = _flips_in_tables(candidate)
    if sum(in_tables.values()) > sum(_flips_in_tables(reference).values()):
        return _blame(locator, next(iter(in_tables)), Verdict.IMPRECISE)
    far = [pair for pair in unequal if pair.kind is Kind.OUTPUT and _is_far_off(evidence, pair)]
    if not (far := (yield from _beyond_the_references_flips(evidence, far))):
        return None
    # A few numbers can be moved this far by one near-tie that the reference happens not to have.
    elements = (pair.real(*source).numel() for pair in far for source in enumerate(evidence.plain))
    verdict = Verdict.IMPRECISE if max(elements) >= sizes.STEADY_FROM else Verdict.INCONCLUSIVE
    return _blame(locator, max(flipped, key=lambda index: candidate[index].flips), verdict)


def _blame(locator: Locator, decided_on: int, verdict: Verdict) -> Blame:
    if rounded := origin_of_loss(locator.matching, decided_on):
        cause = f"{rounded.cause}, and decisions taken on it go wrong"
        return dataclasses.replace(rounded, cause=cause, verdict=verdict)
    loss = precision_loss.find_loss(locator.matching, [decided_on])
    node = precision_loss.narrow_source(locator.nodes, decided_on) or (
        loss.node if loss else locator.nodes[decided_on]
    )
    cause = (
        f"{node.dtype} cannot tell the values of {node.name or node.op} apart, and decisions "
        "taken on them go wrong by more than near-ties explain"
    )
    advice = ("keep positions and ids as integers, and decide on scores in float32",)
    return Blame(culprit_at(node, locator.nodes), cause, advice, verdict)


def _flips_in_tables(nodes: list[Node]) -> dict[int, int]:
    is_table = precision_loss.tables(nodes)
    return {
        index: node.flips
        for index, node in enumerate(nodes)
        if is_table[index] and node.flips and node.error and node.precision.is_half
    }


def _is_far_off(evidence: Evidence, pair: Pair) -> bool:
    reference, candidate = (pair.real(*source) for source in enumerate(evidence.plain))
    if reference.shape != candidate.shape:
        return abs(reference.numel() - candidate.numel()) > sizes.FAR_OFF * reference.numel()
    difference = sizes.finite(sizes.distance(reference, candidate))
    if is_float(reference):
        return sizes.relative(difference, reference) > sizes.FAR_OFF
    return int(difference.count_nonzero()) > sizes.FAR_OFF * candidate.numel()


def _beyond_the_references_flips(evidence: Evidence, pairs: list[Pair]) -> Inquiry[list[Pair]]:
    """Near-ties are the model's own: rounding the reference more coarsely flips them there too."""
    reference = evidence.sides[REFERENCE]
    coarser = Perturbation(rounding=WITHIN_NOISE, as_if=as_if(*evidence.sides))
    moves = Moves([Rerun(reference, Watch.EXACT, coarser)], WITHIN_NOISE, "near-ties")

    def excess(pair: Pair) -> float:
        if not pair.present(REFERENCE, reference.exact):
            return 0.0
        exact = pair.exact(REFERENCE, reference.exact)
        own, candidate = (pair.real(*source) for source in enumerate(evidence.plain))
        if not exact.shape == own.shape == candidate.shape:
            resized = max(moves.resized(REFERENCE, pair), abs(own.numel() - exact.numel()))
            return sizes.ratio(abs(candidate.numel() - exact.numel()), resized)
        gap, own_gap = (sizes.finite(sizes.distance(exact, real)) for real in (candidate, own))
        noise = moves.of(REFERENCE, pair, gap).maximum(own_gap)
        return sizes.ratio(sizes.norm(gap), sizes.norm(noise))

    for count in BATCHES:
        if not (pairs := [pair for pair in pairs if excess(pair) > WITHIN_NOISE]):
            return []
        yield from moves.add(pairs, count)
    return [pair for pair in pairs if excess(pair) > WITHIN_NOISE]
