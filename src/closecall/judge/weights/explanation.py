"""What happened to one tensor, in words."""

from dataclasses import dataclass

from closecall.types.finding import Verdict


@dataclass(frozen=True)
class Explanation:
    # The words that all tensors with this explanation share, so that they take one line.
    kind: str
    # The details for this tensor, which follow `kind` in the sentence.
    rest: str = ""
    verdict: Verdict = Verdict.DIFFERENT
    advice: str | None = None
    # RMS of the difference, relative to the reference's.
    difference: float | None = None
    # For `rounding`: the relative change that the cast could hide.
    limit: float | None = None
    bits_lost: float | None = None
    # The values are all there, under another name or in another arrangement.
    rearranged: bool = False

    def __str__(self) -> str:
        return self.kind + self.rest


def axis_name(axis: int, dimensions: int) -> str:
    if dimensions == 1:
        return "elements"
    if axis == 0:
        return "rows"
    return "columns" if dimensions == 2 else f"slices along axis {axis}"
