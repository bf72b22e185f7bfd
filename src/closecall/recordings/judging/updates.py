"""What the recordings say about their optimizers."""

from closecall.recordings.judging.results import UPDATE, Results
from closecall.recordings.records import Recordings

# They choose a kernel or a device, or only serve a scheduler, and leave the maths alone.
_HARMLESS = ("foreach", "fused", "capturable", "differentiable", "initial_lr")


def first_update(results: Results) -> tuple[int, int] | None:
    """The stage at which weights first change."""
    return next((row.stage for row in results.rows.values() if row.stage[1] == UPDATE), None)


def changed_settings(recordings: Recordings, step: int) -> list[str]:
    """For two optimizers of one class."""
    theirs, ours = (recording.steps[step] for recording in recordings)
    return [
        f"{name} is {value} in the reference and {ours.settings[name]} in the candidate"
        for name, value in theirs.settings.items()
        if theirs.optimizer == ours.optimizer and not name.startswith(_HARMLESS)
        if not _alike(value, ours.settings.get(name, value))
    ]


def _alike(first: str, second: str) -> bool:
    """A schedule's cosine can differ in its last digits between platforms."""
    try:
        return f"{float(first):.12g}" == f"{float(second):.12g}"
    except ValueError:
        return first.strip("()[]") == second.strip("()[]")
