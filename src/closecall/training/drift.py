"""How far two free-running trainings drift apart, beside how far rounding alone takes it.

This never decides a verdict: one flipped near-tie can separate two sound runs for good.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from closecall.measure import sizes
from closecall.types.finding import Table
from closecall.types.wording import size

# Rows are kept after 1, 3, 10, 30, ... steps, and only the latest few of those.
_ROWS = 6
# A drift this many times the control's is worth a word.
_FAR_BEYOND = 100
_COLUMNS = ("steps", "weights apart", "control", "loss gaps, summed", "control")


class Drift:
    def __init__(self) -> None:
        self._rows: list[tuple[int, float, float, float, float]] = []

    def add(
        self,
        loss: float,
        weights: Mapping[str, Tensor],
        free_losses: Sequence[float],
        free_weights: Sequence[Mapping[str, Tensor]],
    ) -> tuple[int, float, float, float, float]:
        """The reference's step, then the free candidate's and the control's."""
        steps, _, _, *sums = self._rows[-1] if self._rows else (0, 0.0, 0.0, 0.0, 0.0)
        if self._rows and str(steps).rstrip("0") not in ("1", "3"):
            self._rows.pop()
        drift, control = (_apart(weights, other) for other in free_weights)
        gaps = [total + _gap(loss, own) for total, own in zip(sums, free_losses, strict=True)]
        self._rows = [*self._rows, (steps + 1, drift, control, gaps[0], gaps[1])][-_ROWS:]
        return self._rows[-1]

    def tables(self) -> Iterator[Table]:
        if any(any(row[1:]) for row in self._rows):
            title = "Left to run free, beside a control that has only rounding noise"
            yield Table(title=title, columns=_COLUMNS, rows=tuple(self._rows))

    def notes(self) -> Iterator[str]:
        _, drift, control, _, _ = self._rows[-1] if self._rows else (0, 0.0, 0.0, 0.0, 0.0)
        if drift == math.inf:
            yield "left to run free, the candidate reaches NaN or infinity"
        elif drift > sizes.FAR_OFF or drift > _FAR_BEYOND * control > 0:
            yield (
                f"left to run free, the weights end {size(drift)} apart; "
                "training amplifies rounding, and one flipped near-tie can do that"
            )


def _gap(first: float, second: float) -> float:
    alike = first == second or (math.isnan(first) and math.isnan(second))
    return 0.0 if alike else abs(first - second) if math.isfinite(first - second) else math.inf


def _apart(weights: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> float:
    gaps = (sizes.norm(sizes.distance(weight, others[name])) for name, weight in weights.items())
    norms = (sizes.norm(sizes.finite(sizes.wide(weight))) for weight in weights.values())
    return sizes.ratio(math.hypot(*gaps), math.hypot(*norms))
