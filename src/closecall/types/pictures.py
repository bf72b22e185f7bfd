"""What a report can draw: measured numbers, in records that are small beside the tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Measure = Literal["observed difference", "exact difference", "error"]


class Point(NamedTuple):
    """One value of the candidate. Sizes are RMS values over its own; None is unmeasured."""

    phase: str
    module: str | None
    # The op that made it, or the name of a result.
    name: str
    difference: float | None = None
    exact_difference: float | None = None
    reference_error: float | None = None
    candidate_error: float | None = None
    # The difference comes from sums over the values, and may be far larger than is said here.
    difference_at_least: bool = False
    exact_at_least: bool = False
    # A result of the plain runs, measured in every element.
    is_result: bool = False

    def is_within(self, module: str | None) -> bool:
        return bool(module and self.module and f"{self.module}.".startswith(f"{module}."))

    @property
    def noise(self) -> float | None:
        errors = (self.reference_error, self.candidate_error)
        return max((error for error in errors if error is not None), default=None)


@dataclass(frozen=True, kw_only=True)
class Curve:
    """Values along the longest chain of ops, forward and then backward."""

    points: tuple[Point, ...]
    # How many values the chain has. Of a long one, only some are measured.
    length: int
    # The culprit's point, or the first one that it reaches.
    marked: int | None = None
    # The op and the module that were marked. Further experiments may name another culprit.
    marked_as: tuple[str | None, str | None] = (None, None)
    # The plain runs used a compiler or a runtime, and the chain follows the program given to it.
    replayed: bool = False


class Profile(NamedTuple):
    """The largest difference in each stretch of one axis."""

    axis: int
    # How many indices a stretch holds.
    step: int
    peaks: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class ErrorMap:
    """The largest absolute difference in each part of a tensor, over all of its elements."""

    name: str
    kind: str
    shape: tuple[int, ...]
    measure: Measure
    # One for each axis that is longer than 1.
    profiles: tuple[Profile, ...]
    # The two of those axes that `cells` has as rows and columns, if there are two.
    plane: tuple[int, int] | None
    cells: tuple[tuple[float, ...], ...]
    peak_at: tuple[int, ...]


class LayerError(NamedTuple):
    """What a quantised layer adds to its own output, relative to that output."""

    layer: str
    format: str
    measured: float
    expected: float


class DriftPoint(NamedTuple):
    """Free-running training against the reference, beside a control that has only rounding."""

    steps: int
    weights: float
    control_weights: float
    losses: float
    control_losses: float


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    # Such as "Reference", and the file and line.
    title: str
    place: str
    first_line: int
    lines: tuple[str, ...]
    marked_lines: frozenset[int]


class Token(NamedTuple):
    text: str
    # The candidate's log-probability of it, less the reference's. None if it was not scored.
    gap: float | None
    generated: bool


class Passage(NamedTuple):
    title: str
    tokens: tuple[Token, ...]


@dataclass(frozen=True, kw_only=True)
class Pictures:
    curve: Curve | None = None
    # The last value that each module made in the forward pass, in the order of the run.
    modules: tuple[Point, ...] = ()
    error_map: ErrorMap | None = None
    drift: tuple[DriftPoint, ...] = ()
    # In the order of the run.
    quantised_layers: tuple[LayerError, ...] = ()
    excerpts: tuple[Excerpt, ...] = ()
    passages: tuple[Passage, ...] = ()
    # The statement at each "file:line" that the explanation names.
    statements: Mapping[str, str] = field(default_factory=dict)
    # Why a picture is missing that should be there.
    failures: tuple[str, ...] = ()


# Where the sides ran: a title for each place, and its versions and settings.
Environments = Mapping[str, Mapping[str, str]]
