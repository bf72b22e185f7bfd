"""Comparing the settings of the recorded optimizers, parameter group by parameter group."""

import math
import re

from closecall.align.names import unwrapped
from closecall.recordings.records import Recordings, Step
from closecall.types.precision import EQUAL_IN_FLOAT64

# They choose a kernel or a device, or only serve a scheduler, and leave the maths alone.
_HARMLESS = ("foreach", "fused", "capturable", "differentiable", "initial_lr")


def first_step(recordings: Recordings) -> int:
    """The number that reports give to the first compared step."""
    return max(recording.first_step for recording in recordings)


def changed_settings(recordings: Recordings, step: int, ignored: tuple[str, ...] = ()) -> list[str]:
    """For two optimizers of one class."""
    reference, candidate = (recording.steps[step] for recording in recordings)
    if reference.optimizer != candidate.optimizer:
        return []
    changes: dict[str, str] = {}
    for groups, weight in group_pairs(reference, candidate).items():
        old, new = map(settings_of, (reference, candidate), groups)
        for name, value in old.items():
            if name not in (*_HARMLESS, *ignored) and not alike(value, new.get(name, value)):
                whose = f", for {weight}" * bool(weight and max(groups))
                text = f"{name} is {value} in the reference and {new[name]} in the candidate"
                changes.setdefault(name, text + whose)
    return list(changes.values())


def group_pairs(reference: Step, candidate: Step) -> dict[tuple[int, int], str | None]:
    """Parameter groups that have a weight in common, with its name. Otherwise by position."""
    held = {unwrapped(name): at for at, names in enumerate(candidate.groups) for name in names}
    pairs: dict[tuple[int, int], str | None] = {}
    for at, names in enumerate(reference.groups):
        for name in (name for name in map(unwrapped, names) if name in held):
            pairs.setdefault((at, held[name]), name)
    counts = set(map(_group_count, (reference, candidate)))
    return pairs or {(at, at): None for at in range(counts.pop() if len(counts) == 1 else 0)}


def _group_count(step: Step) -> int:
    numbers = {
        found[1] for name in step.settings if (found := re.search(r" of group (\d+)$", name))
    }
    return len(step.groups) or len(numbers) or 1


def settings_of(step: Step, group: int) -> dict[str, str]:
    suffix = f" of group {group}" * (_group_count(step) > 1)
    return {n.removesuffix(suffix): v for n, v in step.settings.items() if n.endswith(suffix)}


def alike(first: str, second: str) -> bool:
    """A schedule's cosine can differ in its last digits between platforms."""
    try:
        return (
            math.isclose(float(first), float(second), rel_tol=EQUAL_IN_FLOAT64) or first == second
        )
    except ValueError:
        return first.strip("()[]") == second.strip("()[]")
