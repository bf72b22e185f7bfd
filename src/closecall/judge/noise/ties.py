"""A value sits exactly on a tie, so that float64's own rounding picks the side."""

from closecall.judge.evidence import Evidence
from closecall.judge.exact import EXACT
from closecall.judge.noise.source import Removed


def _off_ties(evidence: Evidence, side: int) -> dict[str, bool]:
    """Both shadows move alike, even if only one of them has met a tie."""
    return {"off_ties": True} if any(runs.exact.fragile for runs in evidence.sides) else {}


EXACT_TIES = Removed(
    name="off exact ties",
    test=EXACT,
    changes=_off_ties,
    note="some values sit exactly on a tie, where rounding picks the side",
)
