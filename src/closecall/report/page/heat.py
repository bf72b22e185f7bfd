"""The map of a tensor's error, as shades on a log scale."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from closecall.report.lines import cell
from closecall.types.pictures import ErrorMap, Profile
from closecall.types.wording import tensor_title

# The style sheet has this many shades. They span up to three powers of ten below the peak.
_SHADES, _MOST_POWERS = 9, 3
_STYLES = {"observed difference": "observed", "exact difference": "exact", "error": "own"}


class Patch(NamedTuple):
    """A grid of cells, as one path for each CSS class."""

    width: int
    height: int
    paths: dict[str, str]
    across: str
    last_column: int
    down: str | None = None
    last_row: int | None = None


class Heat(NamedTuple):
    title: str
    # The CSS class of the same measure's line in a chart.
    style: str
    patches: list[Patch]
    # CSS class and words.
    legend: list[tuple[str, str]]
    caption: str


def heat(found: ErrorMap) -> Heat:
    peaks = [peak for profile in found.profiles for peak in profile.peaks]
    values = [*peaks, *itertools.chain.from_iterable(found.cells)]
    finite = list(filter(math.isfinite, values))
    top, typical = max(finite, default=0.0), statistics.median(finite or [0.0])
    # The typical cell gets a middle shade, unless it is far below the peak.
    below = math.log10(top) - math.log10(typical) if typical else _MOST_POWERS
    powers = min(max(round(2 * below), 1), _MOST_POWERS)

    def patch(rows: Sequence[Sequence[float]], across: int, down: int | None = None) -> Patch:
        drawn = Patch(
            len(rows[0]),
            len(rows),
            _paths(rows, top, powers),
            f"axis {across}",
            found.shape[across] - 1,
        )
        if down is None:
            return drawn
        return drawn._replace(down=f"axis {down}", last_row=found.shape[down] - 1)

    patches = [patch(found.cells, found.plane[1], found.plane[0])] if found.plane else []
    patches += [
        patch([p.peaks], p.axis) for p in found.profiles if p.axis not in (found.plane or ())
    ]
    legend = [("zero", "equal")] * (0 in values)
    if top:
        legend += [("s0", f"{cell(top / 10**powers)} or less")]
        legend += [(f"s{shade}", "") for shade in range(1, _SHADES - 1)]
        legend += [(f"s{_SHADES - 1}", cell(top))]
    broken = math.inf in peaks
    legend += [("broken", "NaN or ∞ on one side only")] * broken
    where = "The first NaN or infinity" if broken else f"The largest, {cell(top)},"
    caption = (
        f"The absolute {found.measure}, in shape {list(found.shape)}. "
        f"{_cells(found.profiles)} {where} is at {list(found.peak_at)}."
    )
    return Heat(
        tensor_title(found.name, found.kind), _STYLES[found.measure], patches, legend, caption
    )


def _cells(profiles: Sequence[Profile]) -> str:
    if len(profiles) <= 2 and all(profile.step == 1 for profile in profiles):
        return "Each cell is one element."
    return "Each cell shows the largest of all the elements that it covers."


def _paths(rows: Sequence[Sequence[float]], top: float, powers: int) -> dict[str, str]:
    def shade(value: float) -> str:
        if value in (0, math.inf):
            return "broken" if value else "zero"
        below = (math.log10(top) - math.log10(value)) / powers
        return f"s{max(round((1 - below) * (_SHADES - 1)), 0)}"

    paths: dict[str, str] = {}
    for y, row in enumerate(rows):
        x = 0
        for style, run in itertools.groupby(map(shade, row)):
            length = len(list(run))
            paths[style] = f"{paths.get(style, '')}M{x} {y}h{length}v1h-{length}z"
            x += length
    return paths
