"""Sharing optimizer state, whatever each optimizer calls it.

A tensor matches one of the other side's if a step leaves both with the same exact values. Names
prove nothing: two sound optimizers can keep other things under `momentum_buffer`.
"""

from collections.abc import Mapping

from torch import Tensor

from closecall.align.weights.index import find_copies
from closecall.judge.steps.plan import held_in
from closecall.measure.sizes import FAR_OFF, peak
from closecall.training.screen import PLAIN_LIMIT, largest_gap, within_roundings
from closecall.types.bits import same_bits
from closecall.types.precision import EQUAL_IN_FLOAT64, precision_of

Tensors = dict[str, Tensor]

# Marks a match that is one of the reference's weights, as a master copy's is.
WEIGHT = "<weight>"


def with_weights(state: Tensors, weights: Tensors) -> Tensors:
    return state | {WEIGHT + name: weight for name, weight in weights.items()}


def match_state(
    reals: tuple[Tensors, Tensors], exacts: tuple[Tensors, Tensors] | None
) -> dict[str, str]:
    """Candidate name -> reference name. Without exact values, nearly equal real ones must do."""

    def same_exact(reference: Tensor, candidate: Tensor) -> bool:
        return largest_gap(reference, candidate) <= EQUAL_IN_FLOAT64 * peak(candidate)

    matches = find_copies(*(exacts or reals), same_exact if exacts else within_roundings)
    # Sharing would repair state that is stored with fewer digits than its dtype has.
    return {
        own: name
        for own, name in matches.items()
        if name not in reals[0]
        or own not in reals[1]
        or not _is_coarse(reals[0][name], reals[1][own])
    }


def _is_coarse(reference: Tensor, candidate: Tensor) -> bool:
    held = held_in(candidate)
    finest = max(precision_of(tensor.dtype).roundoff for tensor in (reference, candidate))
    return bool(held and held.roundoff > finest and held != held_in(reference))


def unlike(reals: tuple[Tensors, Tensors]) -> list[str]:
    """State whose values are further apart than rounding takes them in many steps."""
    reference, candidate = reals
    return [
        name
        for name, own in candidate.items()
        if name in reference and own.numel() > 1
        if largest_gap(reference[name], own) > _apart(reference[name], own) * peak(reference[name])
    ]


def _apart(*tensors: Tensor) -> float:
    return FAR_OFF if any(precision_of(t.dtype).is_half for t in tensors) else PLAIN_LIMIT


def equal_state(reals: tuple[Tensors, Tensors]) -> dict[str, str] | None:
    """Where both optimizers keep the very same state."""
    reference, candidate = reals
    same = reference.keys() == candidate.keys() and all(
        same_bits(tensor, candidate[name]) for name, tensor in reference.items()
    )
    return {name: name for name in reference} if same else None


def unshared(reals: tuple[Tensors, Tensors], matches: Mapping[str, str]) -> tuple[bool, bool]:
    """Whether each side has state of its own, in which rounding errors build up."""

    def any_left(tensors: Tensors, shared: set[str]) -> bool:
        return any(name not in shared and not _counts(t) for name, t in tensors.items())

    return any_left(reals[0], set(matches.values())), any_left(reals[1], set(matches))


def master_copies(state: Tensors, own: Tensors, finest: Tensors) -> Tensors:
    """A copy of a weight, made when the optimizer was, means what that weight means."""
    weights = {name: value for name, value in own.items() if name in finest}
    copies = find_copies(weights, state, lambda weight, held: not largest_gap(weight, held))
    return {name: finest[weight] for name, weight in copies.items()}


def _counts(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and peak(tensor).is_integer()
