"""From the rulings on all results to one place and one cause."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor

from closecall.align.results import Pair
from closecall.align.values import ancestors
from closecall.align.weights import Match, Relation, relate
from closecall.judge.accuracy import WITHIN_NOISE
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence, Shadow
from closecall.judge.location import precision_loss, setup_causes
from closecall.judge.location.culprits import Blame, culprit_at, tensor_culprit
from closecall.judge.location.descriptions import at_result, described
from closecall.judge.location.divergence import Divergence
from closecall.judge.location.hidden_faults import find_hidden_fault
from closecall.judge.location.locator import Locator, forward_first
from closecall.judge.location.other_maths import explained, with_other_sizes
from closecall.judge.location.roundings import with_computations
from closecall.judge.weights import judge_state
from closecall.types.finding import Culprit, Verdict
from closecall.types.graph import Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import InputPerturbation, Kind, Watch

_BUILT_IN = ("aten.", "onnx.", "jax.", "mxnet.")


def assign_blame(evidence: Evidence) -> Inquiry[Blame]:
    blame = yield from _blame(evidence)
    if (blame.verdict or evidence.verdict) is Verdict.IMPRECISE:
        return with_computations(evidence.alignment, blame)
    return blame


def _blame(evidence: Evidence) -> Inquiry[Blame]:
    if evidence.damaged:
        return _state(evidence, evidence.damaged)
    verdict, locator = evidence.verdict, Locator(evidence)
    if verdict is Verdict.ROUNDING:
        return (yield from find_hidden_fault(evidence, locator))
    pairs = evidence.ruled(verdict)
    rulings = [evidence.rulings[pair] for pair in pairs]
    worst = max(pairs, key=lambda p: (p.kind is not Kind.GRADIENT, evidence.rulings[p].excess))
    if verdict is Verdict.IMPRECISE and _shows_step_by_step(locator, worst):
        blame = yield from locator.lost_digits(locator.results([worst]))
        return dataclasses.replace(blame, in_runtime=True)
    if all(ruling.wider for ruling in rulings):
        wider = yield from _in_wider_dtype(evidence)
        return _unshadowed(wider, pairs, Locator(wider).divergence(forward_first(pairs)))
    if all(ruling.real_only for ruling in rulings):
        if any(evidence.weaker_shadow(pair) is Shadow.MISSING for pair in pairs):
            found = locator.divergence(pairs := forward_first(pairs))
            blame = _unshadowed(evidence, pairs, found)
            return (yield from explained(evidence, pairs, found, blame)) if found else blame
        return _in_runtime(evidence, pairs)
    if verdict is Verdict.IMPRECISE:
        results = locator.results([worst])
        hidden = (index for index, _ in precision_loss.hidden_losses(locator.matching, results))
        table = next((index for index in hidden if not locator.nodes[index].live), None)
        return (yield from locator.lost_digits(results if table is None else [table]))
    return (yield from _other_maths(evidence, locator, pairs))


def _in_wider_dtype(evidence: Evidence) -> Inquiry[Evidence]:
    """In the sides' own dtype every value matches, so there the place cannot be found."""
    sides, wider = [], InputPerturbation(wider=True)
    for runs in evidence.sides:
        trace = yield runs.ask("wider dtype", watch=Watch.EXACT, input_perturbation=wider)
        sides.append(dataclasses.replace(runs, pinned=trace, exact=trace))
    return dataclasses.replace(evidence, sides=(sides[REFERENCE], sides[CANDIDATE]))


def _shows_step_by_step(locator: Locator, pair: Pair) -> bool:
    """Whether another runtime's error is there too when it is run one op at a time."""
    nodes = locator.nodes
    replayed = [nodes[i] for i in ancestors(nodes, locator.results([pair])) if nodes[i].replayed]
    return any(nodes[node.parents[0]].error > node.error / WITHIN_NOISE for node in replayed)


def _state(evidence: Evidence, damaged: Sequence[Match]) -> Blame:
    """What happened to the tensors, in the words that `compare_state` uses."""

    def values(match: Match, side: int) -> Tensor:
        return match.sides[side].join(evidence.plain[side].state.tensors.__getitem__)

    single = [m for m in evidence.pairing.matches if m.is_single]
    reference, candidate = (
        {match.name: trace.state.tensors[match.sides[side].names[0]] for match in single}
        for side, trace in enumerate(evidence.plain)
    )
    told, name = judge_state(reference, candidate, ties=False), damaged[0].name
    damage = {tensor.name: tensor.detail for tensor in told.tensors if tensor.detail}
    advice = ("check how this tensor was saved, converted or loaded",)
    cause, own = told.cause, damage.get(name)
    if own and len(damage) > 1 and not (cause or "").startswith(f"{name}:"):
        cause = f"{name}: {own.rstrip('.')}. {cause or ''}".rstrip()
    blame = Blame(tensor_culprit(name), cause or own, advice, damage=damage)
    # The reference's tensors might be the candidate's, saved in a narrower type.
    if told.verdict is Verdict.INCONCLUSIVE and all(
        relate(values(match, CANDIDATE), values(match, REFERENCE)) is Relation.CANDIDATE_ROUNDED
        for match in damaged
    ):
        return dataclasses.replace(blame, verdict=told.verdict, advice=told.advice)
    return blame


def _other_maths(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Inquiry[Blame]:
    if tie := setup_causes.lost_tie(evidence, pairs):
        return tie
    pairs = forward_first(pairs)
    found = locator.divergence(pairs)
    if found and (containment := (yield from with_other_sizes(evidence, pairs, found))):
        found = Locator(evidence, containment).divergence(pairs) or found
    if found is None and evidence.rulings[pairs[0]].small_only:
        cause = "only elements far below the rounding noise of the others differ"
        advice = "look for a floor, an epsilon or a mask value that differs"
        return Blame(tensor_culprit(pairs[0].name, "forward"), cause, (advice,))
    if found is None:
        return at_result(evidence, pairs[0])
    read = {node.name for node in (*found.candidate, *found.reference) if node.origin.stored}
    unequal = [match for match in evidence.pairing.matches if not match.settled]
    if blamed := [match for match in unequal if read & {n for s in match.sides for n in s.names}]:
        return _stored_otherwise(evidence, blamed, len(unequal))
    blame = described(evidence, pairs, found)
    return (
        setup_causes.wrong_mode(evidence, found)
        or setup_causes.other_draws(evidence, found, blame)
        or setup_causes.padding(evidence, pairs, blame)
        or (yield from explained(evidence, pairs, found, blame))
    )


def _stored_otherwise(evidence: Evidence, blamed: list[Match], unequal: int) -> Blame:
    """The candidate's code expects other values, as where a norm is folded into its weights."""
    if not evidence.ruled(Verdict.DIFFERENT):
        # Such weights differ for no harm, so without a clear fault they are no lead.
        return Blame(advice=("compare a form in which no weights are folded",))
    blame = _state(evidence, blamed)
    if unequal > len(blamed) and (damage := blame.damage.get(blamed[0].name)):
        cause = (
            f"the results first differ where this tensor is read ({damage.rstrip('.')}); "
            "if something is folded into it, check that too"
        )
        return dataclasses.replace(blame, cause=cause)
    return blame


def _in_runtime(evidence: Evidence, pairs: list[Pair]) -> Blame:
    blame = at_result(evidence, pairs[0])
    # The op that made the result is where the fault shows, not where it starts.
    culprit = blame.culprit and Culprit(phase=blame.culprit.phase, tensor=blame.culprit.tensor)
    cause = "a side gives other results from one call to the next, or when it is observed"
    if replayed := [ROLES[runs.side] for runs in evidence.sides if runs.replayed]:
        cause = f"the programs agree, but what really runs for the {replayed[-1]} does not"
    return Blame(culprit, cause, in_runtime=True)


def _unshadowed(evidence: Evidence, pairs: list[Pair], found: Divergence | None) -> Blame:
    blame = described(evidence, pairs, found)
    regions = ((CANDIDATE, found.candidate), (REFERENCE, found.reference)) if found else ()
    for side, region in regions:
        if node := next((node for node in region if node.origin is Origin.UNSHADOWED), None):
            cause = f"{node.op} has no shadow, and the first values that do not match come from it"
            culprit = culprit_at(node, evidence.sides[side].nodes)
            explanation = blame.explanation and dataclasses.replace(
                blame.explanation, op=culprit.op, source=culprit.source
            )
            is_custom_op = node.op.count(".") == 1 and not node.op.startswith(_BUILT_IN)
            advice = (f"give {node.op} a @closecall.exact_rule, to check its kernel on its own",)
            return Blame(culprit, cause, advice * is_custom_op, explanation=explanation)
    return blame
