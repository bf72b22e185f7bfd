"""What a run with the reference's value put in shows: a proof of the place, or a next fault."""

from closecall.align.results import Pair
from closecall.align.structure import source_of
from closecall.judge.accuracy import WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, exact_gap, rounding_error
from closecall.judge.exact import EXACT
from closecall.judge.location import causes
from closecall.judge.location.descriptions import described
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.location.locator import Locator
from closecall.judge.location.patching import (
    Patched,
    with_fingerprints,
)
from closecall.judge.location.suspects import only_moves
from closecall.measure import sizes
from closecall.types.roles import CANDIDATE, REFERENCE
from closecall.types.trace import Kind
from closecall.types.wording import size

# What rounded constants leave of a gap, once its cause is gone, is at most this share of it.
_LEFT_OVER = 0.01


def outcome(
    evidence: Evidence, pairs: list[Pair], found: Divergence, result: Patched
) -> Inquiry[tuple[str | None, str | None]]:
    """The proof, and the next fault."""
    if (patched := result.evidence) is None:
        return None, None
    times = f", {len(result.patches):,} times in all" if len(result.patches) > 1 else ""
    done = f"with the reference's value put in here{times},"
    results = "gradients" if pairs[0].kind is Kind.GRADIENT else "results"
    left = [pair for pair in pairs if not _agrees(evidence, patched, pair)]
    unexplained = left or not result.later_inputs_agree
    measured = (yield from with_fingerprints(evidence, pairs, result)) if unexplained else None
    if measured and (next_fault := _next_fault(measured, left, found, result)):
        return None, f"{done} the sides next differ in {next_fault}"
    if not left:
        nodes = evidence.alignment.nodes[CANDIDATE]
        made = {source_of(nodes, i) for i in Locator(evidence).results(pairs)}
        # To patch the results themselves proves nothing.
        if made <= {source_of(nodes, index) for _, index in result.patches}:
            return None, None
        return f"{done} the {results} agree", None
    before, after = (_gap(state, left[0]) for state in (evidence, patched))
    if after < before / 2:
        return (
            f"{done} the difference in {left[0].title} falls from {size(before)} to {size(after)}",
            None,
        )
    return None, None


def _next_fault(
    patched: Evidence, left: list[Pair], found: Divergence, result: Patched
) -> str | None:
    """Its place and cause. None if it lies on the first fault's lines, or may be rounding."""
    locator = Locator(patched, patches=result.patches)
    later = locator.divergence(left, also=result.later_inputs)
    lines = {node.place.source for node in (*found.candidate, *found.reference, found.node)}
    if later is None or later.node.place.source in lines or locator.may_be_rounding(later):
        return None
    if not left and later.fault is Fault.OMITTED and only_moves(later.node):
        # One side alone copies a value on its way to the patch, as it repeats keys for each head.
        return None
    blame = described(patched, left, later)
    assert blame.culprit is not None
    where = blame.culprit.module or blame.culprit.function or "the same pass"
    line = f" ({causes.short_source(later.node)})" * bool(later.node.place.source)
    return f"{where}{line}: {blame.cause}"


def _agrees(before: Evidence, after: Evidence, pair: Pair) -> bool:
    if EXACT.rule(after, pair, None).verdict.safe:
        return True
    if not (before.rulings[pair].real_only or any(map(any, before.loose))):
        return False
    errors = (
        (rounding_error(pair, runs), pair.exact(runs.side, runs.exact)) for runs in before.sides
    )
    noise = max(
        (sizes.relative(error, exact) for error, exact in errors if error is not None), default=0
    )
    return _gap(after, pair) <= min(WITHIN_NOISE * noise, _LEFT_OVER * _gap(before, pair))


def _gap(evidence: Evidence, pair: Pair) -> float:
    gap = exact_gap(pair, evidence.sides)
    exact = pair.exact(REFERENCE, evidence.sides[REFERENCE].exact)
    return float("inf") if gap is None else sizes.relative(gap, exact)
