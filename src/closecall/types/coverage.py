"""What a study compared and what it did not. A pass is computed from this record."""

from dataclasses import dataclass
from typing import NamedTuple


class Gap(NamedTuple):
    """Something that the user expects to be compared, and that was not. It rules out a pass."""

    what: str
    # What would close the gap.
    advice: str


@dataclass(frozen=True, kw_only=True)
class Coverage:
    # What was compared, and how sharply.
    checked: tuple[str, ...] = ()
    # Short sentences that narrow the verdict itself, such as "Forward only." They join its line.
    scope: tuple[str, ...] = ()
    # Things that have nothing to be compared with, for no fault: the gradients of folded weights.
    skipped: tuple[str, ...] = ()
    gaps: tuple[Gap, ...] = ()

    def __or__(self, other: "Coverage") -> "Coverage":
        """Both records, without repeats."""
        return Coverage(
            checked=tuple(dict.fromkeys((*self.checked, *other.checked))),
            scope=tuple(dict.fromkeys((*self.scope, *other.scope))),
            skipped=tuple(dict.fromkeys((*self.skipped, *other.skipped))),
            gaps=tuple(dict.fromkeys((*self.gaps, *other.gaps))),
        )
