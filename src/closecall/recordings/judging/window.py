"""The steps that two recordings have in common. A resumed run is found by its weights."""

import dataclasses
import math
import statistics
from collections.abc import Sequence

from closecall.align.names import Names, pair_by_name
from closecall.recordings.judging import values
from closecall.recordings.judging.merging import merge_recordings
from closecall.recordings.judging.trimming import trimmed, weights_at
from closecall.recordings.records import Recording, Recordings
from closecall.types.roles import CANDIDATE, REFERENCE

# A step moves the weights much further than rounding does, so the right step stands out by this.
_CLEARLY_NEARER = 4


@dataclasses.dataclass(frozen=True)
class Window:
    """Both recordings, with their ranks merged, from the first step that they share."""

    recordings: Recordings
    # The side that starts in the middle of the other's run.
    resumed: int | None = None
    # One side starts where the other's recording ends, so they share no step.
    disjoint: bool = False


def common_steps(ranks: Sequence[Sequence[Recording]], names: Names | None) -> Window:
    """`ranks` has each side's recordings, in the order of its ranks."""
    whole = merge_recordings(ranks[REFERENCE]), merge_recordings(ranks[CANDIDATE])
    offsets = [_offset(whole, side, names) for side in (REFERENCE, CANDIDATE)]
    offsets[CANDIDATE] *= not offsets[REFERENCE]
    firsts = [recording.first_step + at for recording, at in zip(whole, offsets, strict=True)]
    resumed = None if firsts[0] == firsts[1] else firsts.index(min(firsts))
    left = [_last_step(recording) + 1 - at for recording, at in zip(whole, offsets, strict=True)]
    if min(left) <= 0:
        return Window(whole, resumed, disjoint=True)
    # A script that ended early by itself differs from the other in that, so nothing is cut off.
    shorter = whole[left.index(min(left))]
    lengths = [min(left)] * 2 if resumed is not None or shorter.stopped else left
    if not any(offsets) and lengths == left:
        return Window(whole, resumed)
    reference, candidate = (
        merge_recordings([trimmed(rank, start, start + length) for rank in own])
        for own, start, length in zip(ranks, offsets, lengths, strict=True)
    )
    return Window((reference, candidate), resumed)


def _last_step(recording: Recording) -> int:
    return max(outcome.step for outcome in recording.outcomes)


def _offset(recordings: Recordings, side: int, names: Names | None) -> int:
    """How many of this side's steps lie before the weights that the other side starts from."""
    own, other = recordings[side], recordings[1 - side]
    if not any(step.optimizer for step in own.steps):
        return 0
    starts = [weights_at(recording, 0) for recording in recordings]
    held = [[name for rank, name in start if not rank] for start in starts]
    paired = [(old, new) for new, old in pair_by_name(held[0], held[1], names).items()]
    last = weights_at(own, len(own.steps))
    trained = [
        ((0, pair[side]), starts[1 - side][0, pair[1 - side]].value)
        for pair in paired
        if last[0, pair[side]].value.digest != starts[side][0, pair[side]].value.digest
    ]

    def gap(step: int) -> float:
        weights = weights_at(own, step)
        gaps = [values.real_gap(value, weights[key].value) for key, value in trained]
        return statistics.median_high(gaps) if gaps else math.inf

    def is_other_count(step: int) -> bool:
        """In a warm-up from zero, the weights are the same after the first step as before it."""
        counts = [s.state.get("step", 0) for s in (*own.steps[step : step + 1], other.steps[0])]
        return len(set(counts)) > 1

    if not gap(0) and not is_other_count(0):
        return 0
    ranked = sorted((gap(at), is_other_count(at), at) for at in range(len(own.steps) + 1))
    nearest, _, step = ranked[0]
    next_best = next((found for found, _, _ in ranked if found > nearest), 0.0)
    return step if nearest * _CLEARLY_NEARER <= next_best else 0
