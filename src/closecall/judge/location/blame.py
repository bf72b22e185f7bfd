"""From the rulings on all results to one verdict, one place and one cause."""

import dataclasses

from closecall.align.results import Pair
from closecall.align.values import ancestors
from closecall.align.weights import Match
from closecall.judge.asks import Inquiry
from closecall.judge.evidence import Evidence
from closecall.judge.flips import ruined_decision
from closecall.judge.location import precision_loss, setup_causes
from closecall.judge.location.locator import Blame, Locator, culprit_at, tensor_culprit
from closecall.judge.probes import WITHIN_NOISE
from closecall.judge.state_stories import swapped_roles, tell_damage
from closecall.types.finding import Culprit, Verdict, worst_verdict
from closecall.types.graph import Node, Origin
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import InputPerturbation, Kind, Watch


def assign(evidence: Evidence, damaged: list[Match]) -> Inquiry[tuple[Verdict, Blame]]:
    if damaged:
        blame = _state(evidence, damaged)
        return blame.verdict or Verdict.DIFFERENT, blame
    verdict = worst_verdict([Verdict.ROUNDING, *(r.verdict for r in evidence.rulings.values())])
    locator, pairs = Locator(evidence), evidence.ruled(verdict)
    if verdict is Verdict.ROUNDING:
        return (yield from _harmless(evidence, locator))
    worst = max(pairs, key=lambda p: (p.kind is not Kind.GRADIENT, evidence.rulings[p].excess))
    if verdict is Verdict.IMPRECISE and _shows_step_by_step(locator, worst):
        blame = yield from locator.lost_digits(locator.results([worst]))
        blame.out_of_sight = True
    elif all(evidence.rulings[pair].wider for pair in pairs):
        wider = yield from _in_wider_dtype(evidence)
        blame = _unshadowed(wider, Locator(wider), pairs)
    elif all(evidence.rulings[pair].blind for pair in pairs):
        blame = _out_of_sight(evidence, locator, pairs)
    elif verdict is Verdict.IMPRECISE:
        results = locator.results([worst])
        tables = (i for i, _ in precision_loss.hidden_losses(locator.matching, results))
        table = next((index for index in tables if not locator.nodes[index].live), None)
        blame = yield from locator.lost_digits(results if table is None else [table])
    else:
        blame = _other_maths(evidence, locator, pairs)
    return blame.verdict or verdict, blame


def _in_wider_dtype(evidence: Evidence) -> Inquiry[Evidence]:
    """In the sides' own dtype every value matches, so there the place cannot be found."""
    sides = []
    for runs in evidence.sides:
        trace = yield runs.ask(
            "probe", watch=Watch.EXACT, input_perturbation=InputPerturbation(wider=True)
        )
        sides.append(dataclasses.replace(runs, pinned=trace, exact=trace))
    return Evidence(evidence.pairing, (sides[REFERENCE], sides[CANDIDATE]), evidence.rulings)


def _shows_step_by_step(locator: Locator, pair: Pair) -> bool:
    """Whether another runtime's error is there too when it is run one op at a time."""
    nodes = locator.nodes
    sealed = [nodes[i] for i in ancestors(nodes, locator.results([pair])) if nodes[i].replayed]
    return any(nodes[node.parents[0]].error > node.error / WITHIN_NOISE for node in sealed)


def _state(evidence: Evidence, damaged: list[Match]) -> Blame:
    told, name = tell_damage(evidence.plain, evidence.pairing.matches), damaged[0].name
    stories = {tensor.name: tensor.detail for tensor in told.tensors if tensor.detail}
    blame = Blame(tensor_culprit(name), told.cause or stories.get(name), stories=stories)
    if told.verdict is Verdict.INCONCLUSIVE and swapped_roles(evidence.plain, damaged):
        blame.verdict, blame.advice = told.verdict, list(told.advice)
    else:
        blame.advice = ["check how this tensor was saved, converted or loaded"]
    return blame


def _harmless(evidence: Evidence, locator: Locator) -> Inquiry[tuple[Verdict, Blame]]:
    unequal = [pair for pair in evidence.pairing.pairs if not evidence.unchanged(pair)]
    results = locator.results(unequal)
    for node in locator.nodes:
        if node.kernel_wrong or node.kernel_error > precision_loss.LOSSY_KERNEL:
            return _against_its_rule(node, locator)
    for index, ratio in precision_loss.hidden_losses(locator.matching, results) if unequal else ():
        blame = yield from locator.lost_digits([index])
        blame.excess = ratio
        return blame.verdict or Verdict.IMPRECISE, blame
    if (ruined := (yield from ruined_decision(evidence, unequal))) is not None:
        node = precision_loss.narrow_source(locator.nodes, ruined) or locator.nodes[ruined]
        cause = (
            f"{node.dtype} cannot tell the values of {node.name or node.op} apart, and decisions "
            "taken on them go wrong by more than near-ties explain"
        )
        advice = ["keep positions and ids as integers, and decide on scores in float32"]
        return Verdict.IMPRECISE, Blame(culprit_at(node, locator.nodes), cause, advice)
    if (notable := precision_loss.first_notable(locator.matching, results)) is not None:
        # Too little to be `imprecise`, but a kernel that is wrong in one dtype looks just so.
        blame = yield from locator.lost_digits([notable])
        if blame.verdict:
            return blame.verdict, blame
        if blame.culprit and (where := blame.culprit.module or blame.culprit.function):
            evidence.notes.append(f"the candidate is less accurate in {where}: {blame.cause}")
    return Verdict.ROUNDING, Blame(locator.first_other_bits(unequal))


def _against_its_rule(node: Node, locator: Locator) -> tuple[Verdict, Blame]:
    cause = f"{node.op} is {node.kernel_error:,.0f} roundings away from its exact_rule"
    blame = Blame(culprit_at(node, locator.nodes), cause, excess=node.kernel_error)
    return Verdict.DIFFERENT if node.kernel_wrong else Verdict.IMPRECISE, blame


def _other_maths(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    if tie := setup_causes.lost_tie(evidence, pairs):
        return tie
    found = locator.divergence(pairs)
    if found is None:
        return locator.other_maths(pairs, None)
    read = {node.name for node in (*found.ours, *found.theirs) if node.origin.stored}
    unequal = [match for match in evidence.pairing.matches if not match.settled]
    if blamed := [match for match in unequal if read & {n for s in match.sides for n in s.names}]:
        return _stored_otherwise(evidence, blamed, len(unequal))
    blame = locator.other_maths(pairs, found)
    return (
        setup_causes.wrong_mode(evidence, found)
        or setup_causes.other_draws(evidence, found, blame)
        or setup_causes.padding(evidence, pairs, blame)
        or blame
    )


def _stored_otherwise(evidence: Evidence, blamed: list[Match], unequal: int) -> Blame:
    """The candidate's code expects other values, as where a norm is folded into its weights."""
    if not evidence.ruled(Verdict.DIFFERENT):
        # Such weights differ for no harm, so without a clear fault they are no lead.
        return Blame(advice=["compare a form in which no weights are folded"])
    blame = _state(evidence, blamed)
    if unequal > len(blamed) and (story := blame.stories.get(blamed[0].name)):
        blame.cause = (
            f"the results first part where this tensor is read ({story.rstrip('.')}); "
            "if something is folded into it, check that too"
        )
    return blame


def _out_of_sight(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    if any(map(evidence.unshadowed, pairs)):
        return _unshadowed(evidence, locator, pairs)
    blame = locator.other_maths(pairs, None)
    if blame.culprit:
        # The op that made the result is where the fault shows, not where it starts.
        blame.culprit = Culprit(phase=blame.culprit.phase, tensor=blame.culprit.tensor)
    blame.out_of_sight = True
    if sealed := [ROLES[runs.side] for runs in evidence.sides if runs.sealed]:
        blame.cause = f"the programs agree, but what really runs for the {sealed[-1]} does not"
    else:
        blame.cause = "a side gives other results from one call to the next, or when it is observed"
    return blame


def _unshadowed(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    found = locator.divergence(pairs)
    blame = locator.other_maths(pairs, found)
    for side, region in ((CANDIDATE, found.ours), (REFERENCE, found.theirs)) if found else ():
        for node in region:
            if node.origin is Origin.UNSHADOWED:
                cause = (
                    f"{node.op} has no shadow, and the first values that do not match come from it"
                )
                advice = ["for a custom op, @closecall.exact_rule checks the kernel on its own"]
                return Blame(culprit_at(node, evidence.sides[side].nodes), cause, advice)
    return blame
