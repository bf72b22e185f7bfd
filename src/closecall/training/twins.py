"""Sharing optimizer state, whatever each optimizer calls it.

A tensor is the other side's twin if a step leaves both with the same exact values. Names prove
nothing: two sound optimizers can keep other things under `momentum_buffer`.
"""

from collections.abc import Mapping

from torch import Tensor

from closecall.measure import sizes
from closecall.measure.sizes import peak
from closecall.training.screen import largest_gap, within_roundings
from closecall.types.bits import same_bits

Tensors = dict[str, Tensor]

# Between float64's noise, with room for cancellation, and anything that float32 can show.
_SAME_EXACT = 1e-12
# Marks a twin that is one of the reference's weights, as a master copy's is.
WEIGHT = "<weight>"


def with_weights(state: Tensors, weights: Tensors) -> Tensors:
    return state | {WEIGHT + name: weight for name, weight in weights.items()}


def find_twins(
    reals: tuple[Tensors, Tensors], exacts: tuple[Tensors, Tensors] | None
) -> dict[str, str]:
    """Candidate name -> reference name. Without exact values, nearly equal real ones must do."""
    ours, theirs = exacts or reals
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, tensor in ours.items():
        by_shape.setdefault(tuple(tensor.shape), []).append(name)
    peaks = {name: peak(tensor) for name, tensor in ours.items()}

    def alike(name: str, tensor: Tensor, own_peak: float) -> bool:
        if abs(peaks[name] - own_peak) > sizes.FAR_OFF * own_peak:
            return False
        if exacts:
            return largest_gap(ours[name], tensor) <= _SAME_EXACT * own_peak
        return within_roundings(ours[name], tensor)

    twins = {}
    for other, tensor in theirs.items():
        own_peak = peak(tensor)
        # All zeros are alike by chance, unless the name is the same too.
        names = [n for n in by_shape.get(tuple(tensor.shape), ()) if own_peak or n == other]
        names.sort(key=lambda name: name != other)
        if twin := next((name for name in names if alike(name, tensor, own_peak)), None):
            twins[other] = twin
    return twins


def equal_twins(reals: tuple[Tensors, Tensors]) -> dict[str, str] | None:
    """Where both optimizers keep the very same state."""
    ours, theirs = reals
    same = ours.keys() == theirs.keys() and all(same_bits(t, theirs[n]) for n, t in ours.items())
    return {name: name for name in ours} if same else None


def unshared(reals: tuple[Tensors, Tensors], twins: Mapping[str, str]) -> tuple[bool, bool]:
    """Whether each side has state of its own, in which rounding errors build up."""

    def any_left(tensors: Tensors, shared: set[str]) -> bool:
        return any(name not in shared and not _counts(t) for name, t in tensors.items())

    return any_left(reals[0], set(twins.values())), any_left(reals[1], set(twins))


def master_copies(state: Tensors, own: Tensors, finest: Tensors) -> Tensors:
    """A copy of a weight, made when the optimizer was, means what that weight means."""
    return {
        name: finest[weight]
        for name, tensor in state.items()
        for weight, value in own.items()
        if weight in finest and tensor.shape == value.shape and not largest_gap(tensor, value)
        if value.any()
    }


def _counts(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and peak(tensor).is_integer()
