"""What a report says about a fault beyond its place and cause."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Computation:
    """What one side does, from the last values that match to the first that do not."""

    role: str
    expression: str
    # As "file:line", in the order in which they ran.
    sources: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Explanation:
    # The op and the source line that it explains. Further experiments may name another culprit.
    op: str | None
    source: str | None
    computations: tuple[Computation, ...] = ()
    # What the results did when the reference's value was put in at the culprit.
    proof: str | None = None
    # A second fault, which that run showed.
    next_fault: str | None = None
