"""What can become of a cell."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from closecall.types.finding import Culprit, Verdict

RAISED, CRASHED, HUNG = "raised", "crashed", "hung"
NO_VERDICT = (RAISED, HUNG, CRASHED)
# From best to worst. A fault that was found outranks a cell that could not be judged.
LABELS = (
    *(str(verdict) for verdict in Verdict if verdict.severity <= Verdict.INCONCLUSIVE.severity),
    *NO_VERDICT,
    *(str(verdict) for verdict in Verdict if verdict.severity > Verdict.INCONCLUSIVE.severity),
)


@dataclass(frozen=True)
class Outcome:
    label: str
    summary: str
    passed: bool = False
    culprit: Culprit | None = None
    notes: tuple[str, ...] = ()
    # As in `Coverage`. A cell with a gap has not passed.
    scope: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()


@dataclass
class Remarks:
    """Collected while a sweep or a cell is set up."""

    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def worst_label(labels: Iterable[str]) -> str:
    return max(labels, key=LABELS.index)
