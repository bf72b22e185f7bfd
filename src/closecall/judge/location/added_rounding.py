"""One rounding that the reference lacks, and that makes most of the candidate's error.

The accuracy test leaves a wide margin, because errors scatter between sound implementations. A loss
that goes away with one step is no scatter, and needs none.
"""

from closecall.align.results import Pair
from closecall.align.values import ancestors, vanishes
from closecall.judge.accuracy import WITHIN_NOISE, as_if, one_rounding
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Shadow, rounding_error
from closecall.judge.location.culprits import Blame, culprit_at
from closecall.judge.location.locator import Locator
from closecall.measure import sizes
from closecall.types.finding import Verdict
from closecall.types.graph import Origin
from closecall.types.roles import CANDIDATE
from closecall.types.trace import Capability, Kind, Watch

# A step is a cast and the little arithmetic that follows it, as in `t.to(dtype) * frequencies`.
_OPS_IN_A_STEP = 3
# Each trial costs a shadow run.
_STEPS_TRIED = 2


def added_rounding(
    evidence: Evidence, locator: Locator, unequal: list[Pair]
) -> Inquiry[Blame | None]:
    runs = evidence.sides[CANDIDATE]
    suspect = [
        pair
        for pair in unequal
        if pair.kind is Kind.OUTPUT
        and evidence.rulings[pair].excess > WITHIN_NOISE
        and evidence.shadow(pair, CANDIDATE) is Shadow.WATCHED
    ]
    if not (suspect and evidence.can(Capability.RERUNS)):
        return None
    ratios = {pair: _error_ratio(evidence, pair) for pair in suspect}
    if ratios[worst := max(ratios, key=ratios.__getitem__)] <= WITHIN_NOISE:
        return None
    for step in _added_steps(evidence, locator, worst)[:_STEPS_TRIED]:
        # The shadow takes the step's real values for exact, so its rounding counts as no error.
        stored = runs.request.stored_bits | {locator.nodes[index].bits for index in step}
        trace = yield runs.ask("without one rounding", watch=Watch.PINNED, stored_bits=stored)
        before = rounding_error(worst, runs)
        if before is None or not worst.present(CANDIDATE, trace):
            continue
        after = sizes.distance(worst.exact(CANDIDATE, trace), worst.real(CANDIDATE, trace))
        if sizes.norm(sizes.finite(before)) > WITHIN_NOISE * sizes.norm(sizes.finite(after)):
            node = locator.nodes[min(step)]
            what = f"rounds to {node.dtype} what the reference keeps finer"
            advice = ("keep this value in the dtype that the reference has it in",)
            if node.steps > 1:
                what = f"accumulates {node.steps:,} times in {node.dtype}"
                advice = ("accumulate in float32",)
            times = f"{ratios[worst]:.0f} times the expected one"
            cause = f"{node.op} {what}, and that alone makes the error {times}"
            culprit = culprit_at(node, locator.nodes)
            return Blame(culprit, cause, advice, Verdict.IMPRECISE, ratios[worst])
    return None


def _error_ratio(evidence: Evidence, pair: Pair) -> float:
    """Over the whole tensor, and only for one that is too large for luck."""
    reference, candidate = (rounding_error(pair, runs) for runs in evidence.sides)
    if reference is None or candidate is None or candidate.numel() < sizes.STEADY_FROM:
        return 0.0
    exact = pair.exact(CANDIDATE, evidence.sides[CANDIDATE].error_run)
    expected = max(
        map(sizes.norm, (sizes.finite(reference), one_rounding(pair, evidence.sides, exact)))
    )
    return sizes.ratio(sizes.norm(sizes.finite(candidate)), expected)


def _added_steps(evidence: Evidence, locator: Locator, pair: Pair) -> list[frozenset[int]]:
    """Short runs of ops that make an error which the reference lacks, the worst first."""
    nodes, precision = locator.nodes, evidence.sides[CANDIDATE].precision
    # A side that declares a coarser precision rounds all its data; only its casts are its choice.
    declared_coarser = as_if(*evidence.sides) is not None
    # For each value: the step that most of its error comes from, if there is one.
    steps: dict[int, frozenset[int]] = {}
    harm: dict[frozenset[int], float] = {}
    for index in sorted(ancestors(nodes, locator.results([pair]))):
        node = nodes[index]
        if vanishes(node) or not node.error or not node.parents:
            continue
        error, parent = (
            node.relative_error,
            max(node.parents, key=lambda p: nodes[p].relative_error),
        )
        jumps = error > WITHIN_NOISE * nodes[parent].relative_error
        inherited, harmful = steps.get(parent, frozenset()), jumps and parent in steps
        if node.steps > 1 and node.precision.is_half:
            # A kernel's accumulator. Torch's own sums are taken in float32.
            inherited, harmful = frozenset({index}), True
        elif node.origin is not Origin.VIEW and node.place.source and _is_narrowed(locator, index):
            step = inherited | {index}
            ops = sum(nodes[member].origin is Origin.COMPUTED for member in step)
            short = ops <= (0 if declared_coarser and node.live else _OPS_IN_A_STEP)
            if short and not harmful and (jumps or inherited):
                inherited, harmful = step, node.precision.coarser_than(precision)
        if inherited:
            steps[index] = inherited
        if harmful:
            harm[inherited] = max(harm.get(inherited, 0.0), error)
    return sorted(harm, key=lambda step: (harm[step], len(step)), reverse=True)


def _is_narrowed(locator: Locator, index: int) -> bool:
    """Whether the reference has this value too, and only in a finer precision."""
    node, holders = locator.nodes[index], locator.matching.holders(index)
    return bool(holders) and all(node.precision.coarser_than(other.precision) for other in holders)
