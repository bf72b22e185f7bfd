"""Differences that come from how the sides were set up, not from a line of their code."""

from collections import Counter

import torch
from torch import Tensor

from closecall.align.names import unwrapped_module
from closecall.align.results import Pair
from closecall.judge.evidence import Evidence, exact_gap
from closecall.judge.location import causes
from closecall.judge.location.culprits import Blame, tensor_culprit
from closecall.judge.location.divergence import Divergence
from closecall.judge.observed import Observed
from closecall.judge.state import lost_ties, unlike_modes
from closecall.measure import sizes
from closecall.types.finding import Culprit, Verdict
from closecall.types.roles import REFERENCE, ROLES
from closecall.types.trace import Kind

# A position counts as differing if it holds this share of the largest gap.
_NEGLIGIBLE = 1e-9


def lost_tie(evidence: Evidence, pairs: list[Pair]) -> Blame | None:
    if any(pair.kind is not Kind.GRADIENT for pair in pairs):
        return None
    for side, names in lost_ties(evidence.pairing.matches, evidence.plain):
        if any(pair.name in names for pair in pairs):
            cause = (
                f"{' and '.join(names)} are one tensor in the {ROLES[side]} "
                f"and separate ones in the {ROLES[1 - side]}"
            )
            advice = ("tie them again after loading",)
            return Blame(tensor_culprit(names[0], "backward"), cause, advice)
    return None


def wrong_mode(evidence: Evidence, found: Divergence) -> Blame | None:
    region = (*found.candidate, *found.reference)
    if not (causes.draws_of(region) or any("batch_norm" in node.op for node in region)):
        return None
    unlike = unlike_modes(evidence.plain)
    for node in (found.node, *region):
        if (module := unwrapped_module(node.place.module or "")) in unlike:
            reference, candidate = ("training", "evaluation")[:: 1 if unlike[module] else -1]
            cause = (
                f"it is in {reference} mode in the reference "
                f"and in {candidate} mode in the candidate"
            )
            advice = ("call eval() or train() on both",)
            return Blame(Culprit(phase="state", module=module or None), cause, advice)
    return None


def other_draws(evidence: Evidence, found: Divergence, blame: Blame) -> Blame | None:
    """Both sides draw as many numbers from the same distributions, but not the same numbers."""
    if not causes.draws_of((*found.candidate, *found.reference)):
        return None
    reference, candidate = evidence.sides
    if _amounts_drawn(reference) != _amounts_drawn(candidate) or _draw_order(
        reference
    ) == _draw_order(candidate):
        return None
    cause = "both sides draw random numbers, but in another order, layout or dtype"
    advice = ("switch dropout off with eval(), or draw the noise outside and pass it in",)
    return Blame(blame.culprit, cause, advice, Verdict.INCONCLUSIVE)


def _amounts_drawn(runs: Observed) -> Counter[tuple[object, ...]]:
    amounts: Counter[tuple[object, ...]] = Counter()
    for node in causes.draws_of(runs.exact.nodes):
        if node.place.phase == "forward" and not node.output:
            distribution = (v for _, v in node.settings if isinstance(v, float) and v not in (0, 1))
            amounts[tuple(distribution)] += node.fingerprint.numel
    return amounts


def _draw_order(runs: Observed) -> list[object]:
    draws = causes.draws_of(runs.exact.nodes)
    return [(node.op, node.shape, node.strides, node.dtype) for node in draws]


def padding(evidence: Evidence, pairs: list[Pair], blame: Blame) -> Blame | None:
    masks = {name: t for name, t in evidence.plain[REFERENCE].inputs.items() if _is_mask(t)}
    outputs = [pair for pair in pairs if pair.kind is Kind.OUTPUT] if masks else []
    gaps = [exact_gap(pair, evidence.sides) for pair in outputs]
    gaps = [gap for gap in gaps if gap is None or gap.numel() > 1]
    for name, mask in masks.items() if gaps else ():
        for hidden in (mask == 0, mask == 1) if mask.dtype is torch.bool else (mask == 0,):
            if all(gap is not None and _only_at(gap, hidden) for gap in gaps):
                cause = (
                    f"only the positions that {name} masks differ, and kernels fill those freely"
                )
                advice = ("pass select= to compare only the positions that matter",)
                return Blame(blame.culprit, cause, advice)
    return None


def _is_mask(tensor: Tensor) -> bool:
    if tensor.ndim < 2 or tensor.is_complex():
        return False
    zeros = int((tensor == 0).sum())
    return 0 < zeros < tensor.numel() == zeros + int((tensor == 1).sum())


def _only_at(gap: Tensor, hidden: Tensor) -> bool:
    """The mask's axes are the batch and the positions; heads may stand between them."""
    batch, positions = len(hidden), hidden[0].numel()
    differs = gap > _NEGLIGIBLE * sizes.finite(gap).max()
    for axis in (1, 2):
        if gap.ndim > axis and (len(gap), gap.shape[axis]) == (batch, positions):
            rows = differs.movedim(axis, 1).reshape(batch, positions, -1).any(-1)
            if not (rows & ~hidden.reshape(batch, positions).to(rows.device)).any():
                return True
    return False
