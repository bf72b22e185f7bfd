"""The place to name: in the first step and phase whose results show the verdict."""

import dataclasses
import re

from closecall.align.results import Pair, Pairing
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location import blame, causes
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.location.locator import Blame, culprit_at, tensor_culprit
from closecall.judge.ranks.causes import blame_ranks
from closecall.recordings.judging.reasons import FLIPPED
from closecall.recordings.judging.results import UPDATE, Results
from closecall.recordings.judging.review import Review
from closecall.recordings.judging.updates import changed_settings
from closecall.recordings.records import Recordings, step_of
from closecall.types.finding import Culprit, Verdict, worst_verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind


def first_stage(results: Results, evidence: Evidence) -> Evidence | None:
    """The part of the evidence that first shows an unsafe verdict. The rest follows from it."""
    worst = worst_verdict(ruling.verdict for ruling in evidence.rulings.values())
    if worst.safe:
        return None
    shown = [pair for pair in results.rows if evidence.rulings[pair].verdict is worst]
    pairs = [pair for pair in shown if results.rows[pair].stage == results.rows[shown[0]].stage]
    rulings = {pair: evidence.rulings[pair] for pair in pairs}
    return dataclasses.replace(evidence, pairing=Pairing([], pairs), rulings=rulings)


def find_culprit(
    recordings: Recordings, results: Results, evidence: Evidence, review: Review
) -> Inquiry[tuple[Verdict, Blame, int | None]]:
    """The verdict, the blame and its step."""
    if (first := first_stage(results, evidence)) is None:
        verdict, found = yield from blame.assign(evidence, [])
        unequal = (row.stage[0] for row in results.rows.values() if not row.same_bits)
        return verdict, found, next(unequal, None)
    pairs = first.pairing.pairs
    stage = results.rows[pairs[0]].stage
    verdict, found = yield from blame.assign(first, [])
    found = _by_ops(pairs, evidence, review) or found
    counts = [recording.rank.world_size for recording in recordings]
    if counts[REFERENCE] == 1 < counts[CANDIDATE]:
        verdict, found = _among_ranks(first, counts[CANDIDATE], verdict, found)
    if reason := review.reasons.get(pairs[0]):
        flip = review.doubts.first_flip() if reason is FLIPPED else None
        if flip is None:
            # The place where values first part says nothing where they may part for no fault.
            return verdict, Blame(advice=[reason.advice]), None
        side, index = flip
        nodes = evidence.sides[side].nodes
        cause = f"rounding flipped a near-tie here in the {ROLES[side]}"
        found = Blame(culprit_at(nodes[index], nodes), cause, [reason.advice])
        return verdict, found, step_of(recordings[side].steps, index)
    row = results.rows[pairs[0]]
    culprit = found.culprit or Culprit()
    if culprit.tensor == pairs[0].name:
        culprit = dataclasses.replace(culprit, tensor=row.sides[REFERENCE].name)
    if stage[1] == UPDATE and pairs[0].kind is Kind.AFTER and verdict is Verdict.DIFFERENT:
        culprit, found = _in_update(recordings, stage[0], row.sides[REFERENCE].name, culprit, found)
    if culprit.rank is None and max(counts) > 1:
        culprit = dataclasses.replace(culprit, rank=max(side.rank for side in row.sides))
    found.culprit = culprit
    return verdict, found, stage[0]


def _among_ranks(
    evidence: Evidence, count: int, verdict: Verdict, found: Blame
) -> tuple[Verdict, Blame]:
    theirs, ours = evidence.sides
    spread = dataclasses.replace(ours.plain, ranks=(ours.plain,) * count)
    sides = theirs, dataclasses.replace(ours, plain=spread)
    verdict, found = blame_ranks(dataclasses.replace(evidence, sides=sides), verdict, found)
    # `combine=` is an option of `Distributed` alone.
    clauses = (re.split(r"; |, and ", advice) for advice in found.advice)
    found.advice = ["; ".join(c for c in own if "combine=" not in c) for own in clauses]
    return verdict, found


def _by_ops(pairs: list[Pair], evidence: Evidence, review: Review) -> Blame | None:
    """Values that differ from the start blur the place, but one changed setting does not."""
    for pair in pairs:
        if review.doubts.behind(pair) and review.is_changed_formula(pair):
            first = review.likeness(pair).first
            assert first is not None
            twin, node = (
                evidence.sides[side].nodes[first[side]] for side in (REFERENCE, CANDIDATE)
            )
            cause = causes.explain(Divergence(node, Fault.COMPUTES, twin, (node,), (twin,)))
            return Blame(culprit_at(node, evidence.sides[CANDIDATE].nodes), cause)
    return None


def _in_update(
    recordings: Recordings, step: int, name: str, culprit: Culprit, found: Blame
) -> tuple[Culprit, Blame]:
    theirs, ours = (recording.steps[step].optimizer for recording in recordings)
    # A setting says it better than the scalar that it ends up in.
    unlike = changed_settings(recordings, step)
    if not unlike and found.cause and culprit.phase == "update":
        unlike = [found.cause]
    if theirs != ours:
        unlike.insert(
            0, f"the reference steps {theirs or 'no optimizer'}, the candidate {ours or 'none'}"
        )
    placed = tensor_culprit(name, "update")
    if culprit.phase == "update":
        placed = dataclasses.replace(culprit, tensor=name, module=placed.module)
    advice = ["compare the optimizers' settings, their schedules and their saved state"]
    return placed, Blame(placed, "; ".join(unlike) or None, advice)
