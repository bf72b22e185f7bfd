"""What a study concludes. A finding holds numbers and text, never tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from closecall.model.dtypes import FLOAT64_ROUNDOFF, roundoff
from closecall.model.pictures import Environments, Pictures, Point

Phase = Literal["state", "forward", "backward", "update"]


class Verdict(StrEnum):
    """The answer, from best to worst."""

    IDENTICAL = "identical"
    ROUNDING = "rounding"
    INCONCLUSIVE = "inconclusive"
    IMPRECISE = "imprecise"
    DIFFERENT = "different"

    @property
    def severity(self) -> int:
        return list(Verdict).index(self)

    @property
    def safe(self) -> bool:
        return self in (Verdict.IDENTICAL, Verdict.ROUNDING)


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict.severity, default=Verdict.IDENTICAL)


@dataclass(frozen=True, kw_only=True)
class Culprit:
    """The one place where the sides part. What is unknown is None."""

    phase: Phase | None = None
    module: str | None = None
    op: str | None = None
    tensor: str | None = None
    function: str | None = None
    source: str | None = None
    stage: str | None = None
    step: int | None = None
    rank: int | None = None


@dataclass(frozen=True, kw_only=True)
class TensorFinding:
    """One compared tensor. Sizes are RMS values over the tensor's own; None is unmeasured."""

    name: str
    kind: str
    verdict: Verdict
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    difference: float | None = None
    exact_difference: float | None = None
    reference_error: float | None = None
    candidate_error: float | None = None
    detail: str | None = None

    def as_point(self, phase: str) -> Point:
        errors = [self.reference_error, self.candidate_error]
        if roundoff(self.dtype) == FLOAT64_ROUNDOFF:
            # A float64 value is its own shadow, so its error is not zero but unknown.
            errors = [error or None for error in errors]
        unexplained = self.verdict in (Verdict.DIFFERENT, Verdict.INCONCLUSIVE)
        if unexplained and self.difference is not None and self.exact_difference is None:
            # With no exact difference to tell them apart, an error may hold the fault as well.
            least = min((error for error in errors if error is not None), default=None)
            errors = [error if error == least else None for error in errors]
        difference = 0.0 if self.verdict is Verdict.IDENTICAL else self.difference
        sizes = difference, self.exact_difference, errors[0], errors[1]
        return Point(phase, None, self.name, *sizes, is_result=True)


@dataclass(frozen=True, kw_only=True)
class Table:
    """Rows that a study shows under its verdict."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str | int | float | None, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Finding:
    verdict: Verdict
    summary: str
    culprit: Culprit | None = None
    cause: str | None = None
    # The tensor that shows the verdict best.
    worst: TensorFinding | None = None
    bits_lost: float | None = None
    # The smallest relative difference that would have been seen.
    detection_limit: float | None = None
    prediction: str | None = None
    checked: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    tensors: tuple[TensorFinding, ...] = ()
    tables: tuple[Table, ...] = ()
    groups: tuple[tuple[str, ...], ...] = ()
    # The programs agree and what really ran does not: a compiler or a runtime is at fault.
    out_of_sight: bool = False
    # Set when `min_effect` lets other maths pass.
    tolerated: bool = False
    pictures: Pictures = field(default_factory=Pictures, compare=False, repr=False)
    # Set by a study whose runs are read from files. Otherwise `Report` describes this process.
    environments: Environments = field(default_factory=dict, compare=False, repr=False)

    @property
    def passed(self) -> bool:
        return self.verdict.safe or self.tolerated
