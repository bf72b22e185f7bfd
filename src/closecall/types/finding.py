"""What a study concludes. A finding holds numbers and text, never tensors."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from closecall.types.coverage import Coverage
from closecall.types.explanation import Explanation
from closecall.types.pictures import Environments, Pictures, Point
from closecall.types.precision import FLOAT64, precision_of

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
        if precision_of(self.dtype).roundoff == FLOAT64.roundoff:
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
class Damage:
    """What quantisation costs one output, beside what the format leads one to expect."""

    output: str
    # RMS, relative to the reference's output.
    error: float
    expected_error: float
    # For scores: the mean KL divergence, and the share of rows with the same largest entry.
    kl: float | None = None
    expected_kl: float | None = None
    top1: float | None = None
    expected_top1: float | None = None
    # For a text's scores: the RMS of the log importance ratio of tokens that the candidate samples.
    log_ratio: float | None = None
    expected_log_ratio: float | None = None


@dataclass(frozen=True, kw_only=True)
class Fork:
    """The first generated token that differs. Pairs hold the reference's, then the candidate's."""

    # From 1.
    step: int
    tokens: tuple[int, int]
    texts: tuple[str, str] | None = None
    # The prompt, or the row of an output.
    within: str | None = None
    # How far apart the two tokens' scores are, and how far rounding moves such a margin.
    margin: float | None = None
    noise: float | None = None
    near_tie: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    verdict: Verdict
    summary: str
    culprit: Culprit | None = None
    cause: str | None = None
    explanation: Explanation | None = None
    # The tensor that shows the verdict best.
    worst: TensorFinding | None = None
    bits_lost: float | None = None
    # The smallest relative difference that would have been seen.
    detection_limit: float | None = None
    prediction: str | None = None
    damage: Damage | None = None
    fork: Fork | None = None
    coverage: Coverage = field(default_factory=Coverage)
    notes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    tensors: tuple[TensorFinding, ...] = ()
    tables: tuple[Table, ...] = ()
    groups: tuple[tuple[str, ...], ...] = ()
    # The programs agree and what really ran does not: a compiler or a runtime is at fault.
    in_runtime: bool = False
    # Set when `min_effect` lets other maths pass.
    tolerated: bool = False
    pictures: Pictures = field(default_factory=Pictures, compare=False, repr=False)
    # Set by a study whose runs are read from files. Otherwise `Report` describes this process.
    environments: Environments = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        """No study can pass with a gap in its coverage, because no finding can."""
        if self.coverage.gaps and self.passed:
            for name, value in {
                "verdict": Verdict.INCONCLUSIVE,
                "summary": "No fault was found, but not everything could be compared.",
                "culprit": None,
                "detection_limit": None,
                "tolerated": False,
            }.items():
                object.__setattr__(self, name, value)

    @property
    def passed(self) -> bool:
        return self.verdict.safe or self.tolerated

    @property
    def explained(self) -> Explanation | None:
        """The explanation, unless a further experiment has named another culprit since."""
        told, culprit = self.explanation, self.culprit
        return (
            told
            if told and culprit and (told.op, told.source) == (culprit.op, culprit.source)
            else None
        )

    def covering(self, more: Coverage) -> "Finding":
        """With `more` added to its coverage, and the verdict that follows from both."""
        return dataclasses.replace(self, coverage=self.coverage | more)


def rank(finding: Finding) -> tuple[bool, int]:
    """Orders findings from best to worst. One that `min_effect` lets pass is below any failure."""
    return not finding.passed, finding.verdict.severity
