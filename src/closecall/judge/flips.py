"""Flipped decisions that are no near-ties: rounding has destroyed what they were taken on."""

from closecall.align.results import Pair
from closecall.judge.accuracy import as_if
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Shakes, until_explained
from closecall.judge.location.precision_loss import tables
from closecall.judge.probes import WITHIN_NOISE
from closecall.measure import sizes
from closecall.types.graph import Node
from closecall.types.precision import is_float
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind, Perturbation, Watch


def ruined_decision(evidence: Evidence, unequal: list[Pair]) -> Inquiry[int | None]:
    """The candidate's node on which such a decision was taken."""
    theirs, ours = (runs.nodes for runs in evidence.sides)
    flipped = [
        index
        for index, node in enumerate(ours)
        if node.flips and node.error and node.place.phase == "forward"
    ]
    if not flipped:
        return None
    # Positions, ids and masks do not depend on the data's noise, so nothing excuses their flips.
    own, others = _index_flips(ours), _index_flips(theirs)
    if sum(own.values()) > sum(others.values()):
        return next(iter(own))
    far = [pair for pair in unequal if pair.kind is Kind.OUTPUT and _is_far_off(evidence, pair)]
    if far and not (yield from _reference_flips_as_far(evidence, far)):
        return max(flipped, key=lambda index: ours[index].flips)
    return None


def _index_flips(nodes: list[Node]) -> dict[int, int]:
    return {
        index: node.flips
        for index, (node, is_table) in enumerate(zip(nodes, tables(nodes), strict=True))
        if is_table and node.flips and node.error and node.precision.is_half
    }


def _is_far_off(evidence: Evidence, pair: Pair) -> bool:
    theirs, ours = (pair.real(*source) for source in enumerate(evidence.plain))
    if theirs.shape != ours.shape or ours.numel() < sizes.STEADY_FROM:
        return False
    difference = sizes.finite(sizes.distance(theirs, ours))
    if is_float(theirs):
        return sizes.relative(difference, theirs) > sizes.FAR_OFF
    return int(difference.count_nonzero()) > sizes.FAR_OFF * ours.numel()


def _reference_flips_as_far(evidence: Evidence, pairs: list[Pair]) -> Inquiry[bool]:
    """Near-ties are the model's own: rounding the reference more coarsely flips them there too."""
    reference, candidate = evidence.sides
    stand_in = as_if(reference, candidate)

    def perturbation(seed: int) -> Perturbation:
        return Perturbation(seed=seed, rounding=WITHIN_NOISE, as_if=stand_in)

    shakes = Shakes(reference, Watch.EXACT, perturbation, "near-ties")

    def measure(pair: Pair) -> float:
        if not pair.present(REFERENCE, reference.exact):
            return 0.0
        exact = pair.exact(REFERENCE, reference.exact)
        theirs, ours = (pair.real(side, evidence.plain[side]) for side in (REFERENCE, CANDIDATE))
        if exact.shape != ours.shape:
            return 0.0
        gap, own = (sizes.finite(sizes.distance(exact, real)) for real in (ours, theirs))
        noise = shakes.noise(pair, gap).maximum(own)
        return sizes.ratio(sizes.norm(gap), sizes.norm(noise))

    excesses = yield from until_explained(pairs, [shakes], measure, WITHIN_NOISE)
    return max(excesses.values()) <= WITHIN_NOISE
