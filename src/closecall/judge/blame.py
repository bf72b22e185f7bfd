"""From the rulings on all results to one verdict, one place and one cause."""

from collections import Counter

import torch

from closecall.judge import causes, losses, sizes
from closecall.judge.asks import CANDIDATE, REFERENCE, ROLES, Inquiry
from closecall.judge.divergence import Divergence
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.links import Link
from closecall.judge.location import Blame, Locator, culprit_at, tensor_culprit
from closecall.judge.names import unwrapped
from closecall.judge.pairs import Pair
from closecall.judge.state_changes import lost_ties
from closecall.judge.state_stories import tell_damage
from closecall.model.finding import Culprit, Verdict, worst_verdict
from closecall.model.graph import Node, Origin
from closecall.model.trace import Kind

# A position counts as differing if it holds this share of the largest gap.
_NEGLIGIBLE = 1e-9


def assign(evidence: Evidence, damaged: list[Link]) -> Inquiry[tuple[Verdict, Blame]]:
    if damaged:
        return Verdict.DIFFERENT, _state(evidence, damaged)
    verdict = worst_verdict([Verdict.ROUNDING, *(r.verdict for r in evidence.rulings.values())])
    locator, pairs = Locator(evidence), evidence.ruled(verdict)
    if verdict is Verdict.ROUNDING:
        return (yield from _harmless(evidence, locator))
    if all(evidence.rulings[pair].blind for pair in pairs):
        blame = _out_of_sight(evidence, locator, pairs)
    elif verdict is Verdict.IMPRECISE:
        worst = max(pairs, key=lambda p: (p.kind is not Kind.GRADIENT, evidence.rulings[p].excess))
        blame = yield from locator.lost_digits(locator.results([worst]))
    else:
        blame = _other_maths(evidence, locator, pairs)
    return blame.verdict or verdict, blame


def _state(evidence: Evidence, damaged: list[Link]) -> Blame:
    traces = evidence.sides[REFERENCE].plain, evidence.sides[CANDIDATE].plain
    advice = ["check how this tensor was saved, converted or loaded"]
    cause, stories = tell_damage(traces, evidence.pairing.links)
    name = damaged[0].name
    return Blame(tensor_culprit(name), cause or stories.get(name), advice, stories=stories)


def _harmless(evidence: Evidence, locator: Locator) -> Inquiry[tuple[Verdict, Blame]]:
    plain = [(runs.side, runs.plain) for runs in evidence.sides]
    unequal = [pair for pair in evidence.pairing.pairs if not pair.same_bits(*plain)]
    results = locator.results(unequal)
    for node in locator.nodes:
        if node.kernel_wrong or node.kernel_error > losses.LOSSY_KERNEL:
            return _against_its_rule(node, locator)
    for index, ratio in losses.hidden_losses(locator.matching, results) if unequal else ():
        blame = yield from locator.lost_digits([index])
        blame.excess = ratio
        return blame.verdict or Verdict.IMPRECISE, blame
    return Verdict.ROUNDING, Blame(locator.first_other_bits(unequal))


def _against_its_rule(node: Node, locator: Locator) -> tuple[Verdict, Blame]:
    cause = f"{node.op} is {node.kernel_error:,.0f} roundings away from its exact_rule"
    blame = Blame(culprit_at(node, locator.nodes), cause, excess=node.kernel_error)
    return Verdict.DIFFERENT if node.kernel_wrong else Verdict.IMPRECISE, blame


def _other_maths(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    if all(pair.kind is Kind.GRADIENT for pair in pairs):
        for side, names in lost_ties(
            evidence.pairing.links, [runs.plain for runs in evidence.sides]
        ):
            if any(pair.name in names for pair in pairs):
                cause = (
                    f"{' and '.join(names)} are one tensor in the {ROLES[side]} "
                    f"and separate ones in the {ROLES[1 - side]}"
                )
                return Blame(
                    tensor_culprit(names[0], "backward"), cause, ["tie them again after loading"]
                )
    found = locator.divergence(pairs)
    if found is None:
        return locator.other_maths(pairs, None)
    read = {node.name for node in (*found.ours, *found.theirs) if node.origin.stored}
    unequal = [link for link in evidence.pairing.links if not link.settled]
    if blamed := [link for link in unequal if read & {n for s in link.sides for n in s.names}]:
        return _state(evidence, blamed)
    blame = locator.other_maths(pairs, found)
    return (
        _mode(evidence, found)
        or _draw_order(evidence, found, blame)
        or _padding(evidence, pairs, blame)
        or blame
    )


def _mode(evidence: Evidence, found: Divergence) -> Blame | None:
    region = (*found.ours, *found.theirs)
    if not (causes.draws_of(region) or any("batch_norm" in node.op for node in region)):
        return None
    theirs, ours = (
        {unwrapped(f"{n}.x"): on for n, on in r.plain.state.training.items()}
        for r in evidence.sides
    )
    for node in (found.node, *region):
        module = node.place.module
        key = unwrapped(f"{module or ''}.x")
        if key in ours and key in theirs and ours[key] != theirs[key]:
            modes = ["training" if side[key] else "evaluation" for side in (theirs, ours)]
            cause = (
                f"it is in {modes[0]} mode in the reference and in {modes[1]} mode in the candidate"
            )
            return Blame(
                Culprit(phase="state", module=module), cause, ["call eval() or train() on both"]
            )
    return None


def _draw_order(evidence: Evidence, found: Divergence, blame: Blame) -> Blame | None:
    """Both sides draw as many numbers from the same distributions, but not the same numbers."""
    if not (causes.draws_of(found.ours) or causes.draws_of(found.theirs)):
        return None
    tallies: list[Counter[object]] = [Counter(), Counter()]
    for tally, runs in zip(tallies, evidence.sides, strict=True):
        for node in causes.draws_of(runs.exact.nodes):
            if node.place.phase == "forward" and not node.output:
                tally[
                    tuple(v for _, v in node.settings if isinstance(v, float) and v not in (0, 1))
                ] += node.fingerprint.numel
    if tallies[0] != tallies[1]:
        return None
    draws = [causes.draws_of(runs.exact.nodes) for runs in evidence.sides]
    if [(n.op, n.shape, n.strides, n.dtype) for n in draws[0]] == [
        (n.op, n.shape, n.strides, n.dtype) for n in draws[1]
    ]:
        return None
    cause = "both sides draw random numbers, but in another order, layout or dtype, so they get other ones"
    advice = [
        "switch dropout off with eval(), or draw the noise outside and pass it in as an argument"
    ]
    return Blame(blame.culprit, cause, advice, Verdict.INCONCLUSIVE)


def _padding(evidence: Evidence, pairs: list[Pair], blame: Blame) -> Blame | None:
    gaps = [exact_gap(pair, evidence.sides) for pair in pairs if pair.kind is Kind.OUTPUT]
    gaps = [gap for gap in gaps if gap is None or gap.numel() > 1]
    for name, mask in evidence.sides[REFERENCE].plain.inputs.items():
        if not gaps or mask.ndim < 2 or mask.is_complex() or mask.unique().tolist() != [0, 1]:
            continue
        for hidden in (mask == 0, mask == 1) if mask.dtype is torch.bool else (mask == 0,):
            if all(gap is not None and _only_at(gap, hidden) for gap in gaps):
                blame.cause = (
                    f"only the positions that {name} masks differ; kernels fill those as they like"
                )
                blame.advice = ["pass select= to compare only the positions that matter"]
                return blame
    return None


def _only_at(gap: torch.Tensor, hidden: torch.Tensor) -> bool:
    """The mask's axes are the batch and the positions; heads may stand between them."""
    batch, positions = len(hidden), hidden[0].numel()
    differs = gap > _NEGLIGIBLE * sizes.finite(gap).max()
    for axis in (1, 2):
        if gap.ndim > axis and (len(gap), gap.shape[axis]) == (batch, positions):
            rows = differs.movedim(axis, 1).reshape(batch, positions, -1).any(-1)
            if not (rows & ~hidden.reshape(batch, positions).to(rows.device)).any():
                return True
    return False


def _out_of_sight(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    if any(evidence.tainted(pair, side) for pair in pairs for side in (REFERENCE, CANDIDATE)):
        return _unshadowed(evidence, locator, pairs)
    blame = locator.other_maths(pairs, None)
    if blame.culprit:
        # The op that made the result is where the fault shows, not where it starts.
        blame.culprit = Culprit(phase=blame.culprit.phase, tensor=blame.culprit.tensor)
    blame.out_of_sight = True
    if sealed := [ROLES[runs.side] for runs in evidence.sides if runs.sealed]:
        blame.cause = (
            f"the two programs agree, but the code that really runs for the {sealed[-1]} does not"
        )
    else:
        blame.cause = "a side gives other results from one call to the next, or when it is observed"
    return blame


def _unshadowed(evidence: Evidence, locator: Locator, pairs: list[Pair]) -> Blame:
    found = locator.divergence(pairs)
    blame = locator.other_maths(pairs, found)
    for side, region in ((CANDIDATE, found.ours), (REFERENCE, found.theirs)) if found else ():
        for node in region:
            if node.origin is Origin.OPAQUE:
                cause = (
                    f"{node.op} has no shadow, and the first values that do not match come from it"
                )
                advice = ["for a custom op, @closecall.exact_rule checks the kernel on its own"]
                return Blame(culprit_at(node, evidence.sides[side].nodes), cause, advice)
    return blame
