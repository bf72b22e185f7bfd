"""The place to name: in the first step and phase whose results show the verdict."""

import dataclasses
import math
import re

from closecall.align.results import Pair, Pairing
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.location import causes
from closecall.judge.location.blame import assign_blame
from closecall.judge.location.culprits import Blame, culprit_at, tensor_culprit
from closecall.judge.location.divergence import Divergence, Fault
from closecall.judge.ranks.causes import blame_ranks
from closecall.recordings.judging import losses
from closecall.recordings.judging.noise_sources import Recorded
from closecall.recordings.judging.optimizers import changed_settings
from closecall.recordings.judging.results import BACKWARD, FORWARD, UPDATE, Results
from closecall.recordings.records import Recordings, step_of
from closecall.types.finding import Culprit, Phase, Verdict, worst_verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind


def first_stage(results: Results, evidence: Evidence) -> Evidence | None:
    """The part of the evidence that first shows an unsafe verdict. The rest follows from it."""
    worst = worst_verdict(ruling.verdict for ruling in evidence.rulings.values())
    if worst.safe:
        return None
    shown = [pair for pair in evidence.pairing.pairs if evidence.rulings[pair].verdict is worst]
    pairs = [pair for pair in shown if results.rows[pair].stage == results.rows[shown[0]].stage]
    rulings = {pair: evidence.rulings[pair] for pair in pairs}
    return dataclasses.replace(evidence, pairing=Pairing([], pairs), rulings=rulings)


def find_culprit(recorded: Recorded, evidence: Evidence) -> Inquiry[tuple[Blame, int | None]]:
    """The blame and its step."""
    recordings, results = recorded.recordings, recorded.results
    if (first := first_stage(results, evidence)) is None:
        found = yield from assign_blame(evidence)
        unequal = (row.stage[0] for row in results.rows.values() if not row.same_bits)
        return found, next(unequal, None)
    pairs = first.pairing.pairs
    stage = results.rows[pairs[0]].stage
    known = _by_ops(pairs, evidence, recorded) or _by_the_loss(recorded, first, stage)
    found = known or (yield from assign_blame(first))
    counts = [recording.rank.world_size for recording in recordings]
    in_forward = stage[1] == BACKWARD and found.culprit and found.culprit.phase == "forward"
    if counts[REFERENCE] == 1 < counts[CANDIDATE] and not in_forward:
        found = _among_ranks(first, counts[CANDIDATE], found)
    if advice := (ruling := evidence.rulings[pairs[0]]).advice:
        flip = recorded.doubts.first_flip() if ruling.beyond_flip else None
        if flip is None:
            # Values may differ here for no fault, so the first that does is no lead.
            return Blame(advice=(advice,)), None
        side, index = flip
        nodes = evidence.sides[side].nodes
        cause = f"rounding flipped a near-tie here in the {ROLES[side]}"
        found = Blame(culprit_at(nodes[index], nodes), cause, (advice,))
        return found, step_of(recordings[side].steps, index)
    row = results.rows[pairs[0]]
    culprit = found.culprit or Culprit()
    if culprit.tensor == pairs[0].name:
        culprit = dataclasses.replace(culprit, tensor=row.sides[REFERENCE].name)
    verdict = found.verdict or evidence.verdict
    if stage[1] == UPDATE and pairs[0].kind is Kind.AFTER and verdict is Verdict.DIFFERENT:
        culprit, found = _in_update(recordings, stage[0], row.sides[REFERENCE].name, culprit, found)
    if culprit.rank is None and max(counts) > 1:
        culprit = dataclasses.replace(culprit, rank=max(side.rank for side in row.sides))
    return dataclasses.replace(found, culprit=culprit), stage[0]


def changed_formula(recorded: Recorded, evidence: Evidence) -> Evidence | None:
    """The part of the evidence that fails with the same ops and one changed setting, if any."""
    pairs = list(filter(recorded.is_changed_formula, evidence.ruled(Verdict.DIFFERENT)))
    rulings = {pair: evidence.rulings[pair] for pair in pairs}
    return (
        dataclasses.replace(evidence, pairing=Pairing([], pairs), rulings=rulings)
        if pairs
        else None
    )


def _by_the_loss(recorded: Recorded, evidence: Evidence, stage: tuple[int, int]) -> Blame | None:
    """The loss is seldom among the results, so a wrong one may first show in the gradients."""
    (step, phase), recordings, results = stage, recorded.recordings, recorded.results
    if phase == UPDATE or evidence.verdict is not Verdict.DIFFERENT:
        return None
    pairs, padded = evidence.pairing.pairs, results.batches.is_padded(step)
    exact = not any(map(recorded.doubts.behind, pairs))
    ratio = losses.loss_ratio(recordings, step, exact=exact)
    if step not in results.batches.regrouped:
        # A power of two is a loss scale, which the gradients are divided by later.
        if phase == BACKWARD and exact and ratio and math.frexp(ratio)[0] != 0.5:
            return losses.behind_the_loss(recordings, evidence, step, scalars=True)
        return None
    outputs = [
        p for p, row in results.rows.items() if row.stage == (step, FORWARD) and not row.is_few
    ]
    if ratio and not any(pair in pairs for pair in outputs):
        earlier = None
        if not outputs:
            earlier = (
                losses.by_modules(recordings, step, "forward")
                if padded
                else losses.behind_the_loss(recordings, evidence, step, scalars=False)
            )
        return earlier or losses.at_the_loss(recordings, step, ratio)
    if not padded:
        return None
    name: Phase = "backward" if phase == BACKWARD else "forward"
    unplaced = Blame(tensor_culprit(pairs[0].name, name))
    return losses.by_modules(recordings, step, name) or unplaced


def _among_ranks(evidence: Evidence, count: int, found: Blame) -> Blame:
    reference, candidate = evidence.sides
    spread = dataclasses.replace(candidate.plain, ranks=(candidate.plain,) * count)
    sides = reference, dataclasses.replace(candidate, plain=spread)
    found = blame_ranks(dataclasses.replace(evidence, sides=sides), found)
    # `combine=` is an option of `Distributed` alone.
    clauses = (re.split(r"; |, and ", advice) for advice in found.advice)
    return dataclasses.replace(
        found, advice=tuple("; ".join(c for c in own if "combine=" not in c) for own in clauses)
    )


def _by_ops(pairs: list[Pair], evidence: Evidence, recorded: Recorded) -> Blame | None:
    """Values that differ from the start blur the place, but one changed setting does not."""
    for pair in pairs:
        if (recorded.doubts.behind(pair) or recorded.starts_differ) and recorded.is_changed_formula(
            pair
        ):
            first = recorded.likeness(pair).first
            assert first is not None
            reference, node = (
                evidence.sides[side].nodes[first[side]] for side in (REFERENCE, CANDIDATE)
            )
            cause = causes.explain(
                Divergence(node, Fault.COMPUTES, reference, (node,), (reference,))
            )
            return Blame(culprit_at(node, evidence.sides[CANDIDATE].nodes), cause)
    return None


def _in_update(
    recordings: Recordings, step: int, name: str, culprit: Culprit, found: Blame
) -> tuple[Culprit, Blame]:
    reference, candidate = (recording.steps[step].optimizer for recording in recordings)
    # The optimizer's setting is clearer than the op's scalar that is computed from it.
    unlike = changed_settings(recordings, step)
    if not unlike and found.cause and culprit.phase == "update":
        unlike = [found.cause]
    if reference != candidate:
        unlike.insert(
            0,
            f"the reference steps {reference or 'no optimizer'}, "
            f"the candidate {candidate or 'none'}",
        )
    placed = tensor_culprit(name, "update")
    if culprit.phase == "update":
        placed = dataclasses.replace(culprit, tensor=name, module=placed.module)
    advice = ("compare the optimizers' settings, their schedules and their saved state",)
    return placed, Blame(placed, "; ".join(unlike) or None, advice)
