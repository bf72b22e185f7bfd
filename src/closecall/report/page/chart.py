"""Sizes on a log scale. Across it all is in percent, so that text keeps its size at any width."""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# In pixels: the plot, and the lanes for what a log scale cannot hold.
TOP, BOTTOM, _LANE = 44, 300, 24
_MOST_TICKS = 7
# A line bridges no more unmeasured points than this. It jumps over one at most.
_LONGEST_BRIDGE = 8
# The plot's width on a desktop and on a phone, in characters of its labels.
_WIDE, _NARROW = 90, 40


class Series(NamedTuple):
    # Its CSS class. "band" is filled.
    style: str
    label: str
    values: Sequence[float | None]
    # Points that are only lower bounds.
    bounds: Container[int] = ()


class Line(NamedTuple):
    style: str
    label: str
    path: str
    # The parts of the line that pass over unmeasured points.
    bridges: str
    # x, y and CSS class.
    dots: list[tuple[float, float, str]]


class Label(NamedTuple):
    x: float
    text: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    caption: str
    # What must be known before the chart is read.
    warning: str | None = None
    lines: list[Line]
    # y, text and CSS class.
    ticks: list[tuple[float, str, str]]
    # Below the plot, with the CSS class that says at which widths there is room for each.
    labels: list[tuple[Label, str]]
    # Start, width and words for each point.
    readings: list[tuple[float, float, str]]
    headings: Sequence[Label] = ()
    # Start and width.
    stripes: Sequence[tuple[float, float]] = ()
    marker: Label | None = None
    top: int = TOP
    bottom: int = BOTTOM

    @property
    def marker_labels(self) -> list[tuple[Label, str]]:
        return fitting([self.marker] if self.marker else [])


class Scale:
    def __init__(self, series: Sequence[Series]) -> None:
        values = [value for one in series for value in one.values if value is not None]
        powers = [math.log10(value) for value in values if 0 < value < math.inf]
        self._zeros = 0 in values
        self._broken = not all(map(math.isfinite, values))
        self._empty = not powers
        self._low = math.floor(min(powers, default=0) - 0.1)
        self._high = math.ceil(max(powers, default=0) + 0.1)
        self._top = TOP + _LANE * self._broken
        self._bottom = BOTTOM - _LANE * self._zeros

    def y(self, value: float) -> float:
        if value == 0 or not math.isfinite(value):
            return BOTTOM if value == 0 else TOP
        return self._at(math.log10(value))

    def _at(self, power: float) -> float:
        share = (power - self._low) / (self._high - self._low)
        return round(self._bottom - share * (self._bottom - self._top), 1)

    def ticks(self) -> list[tuple[float, str, str]]:
        step = math.ceil((self._high - self._low) / _MOST_TICKS)
        powers = () if self._empty else range(self._high, self._low - 1, -step)
        ticks = [(self._at(power), f"1e{power}" if power else "1", "rule") for power in powers]
        ticks += [(BOTTOM, "0", "lane")] * self._zeros
        return ticks + [(TOP, "NaN, ∞", "lane")] * self._broken

    def lines(
        self, xs: Sequence[float], series: Sequence[Series], cuts: Container[int] = ()
    ) -> list[Line]:
        """No line leads into a point of `cuts`."""
        lines = []
        for one in series:
            path, bridges, dots = "", "", []
            for run in _runs(one.values, cuts):
                spots = {index: (xs[index], self.y(value)) for index, value in run}
                if one.style == "band":
                    path += _area(list(spots.values()))
                    continue
                dots += [(*spots[i], "bound" if v and i in one.bounds else "dot") for i, v in run]
                for before, after in itertools.pairwise(spots):
                    if after == before + 1:
                        path += _path(spots[before], spots[after])
                    elif after == before + 2 or abs(spots[after][1] - spots[before][1]) < _LANE:
                        bridges += _path(spots[before], spots[after])
            if path or dots:
                lines.append(Line(one.style, one.label, path, bridges, dots))
        return lines


def _path(*spots: tuple[float, float]) -> str:
    return "M" + "L".join(f"{x:.2f} {y:g}" for x, y in spots)


def _area(spots: list[tuple[float, float]]) -> str:
    """Wide enough to be seen, even under a single point."""
    left, right = (spots[0][0] - 0.4, spots[0][1]), (spots[-1][0] + 0.4, spots[-1][1])
    return _path((left[0], BOTTOM), left, *spots, right, (right[0], BOTTOM))


def _runs(
    values: Sequence[float | None], cuts: Container[int]
) -> Iterator[list[tuple[int, float]]]:
    run: list[tuple[int, float]] = []
    for index, value in enumerate(values):
        if run and (index in cuts or index - run[-1][0] > _LONGEST_BRIDGE + 1):
            yield run
            run = []
        if value is not None:
            run.append((index, value))
    if run:
        yield run


def spread(count: int) -> list[float]:
    return [round(100 * (index + 0.5) / count, 2) for index in range(count)]


def edges(xs: Sequence[float]) -> list[float]:
    """Where one point's share of the width ends and the next one's begins."""
    return [0.0, *(round((a + b) / 2, 2) for a, b in itertools.pairwise(xs)), 100.0]


def readings(xs: Sequence[float], texts: Sequence[str]) -> list[tuple[float, float, str]]:
    spans = itertools.pairwise(edges(xs))
    return [(a, round(b - a, 2), text) for (a, b), text in zip(spans, texts, strict=True)]


def fitting(labels: Sequence[Label]) -> list[tuple[Label, str]]:
    """For each width, the labels that do not overlap. Earlier ones have the first claim."""
    fitted = []
    for style, width in (("wide", _WIDE), ("narrow", _NARROW)):
        taken: list[tuple[float, float]] = []
        for label in labels:
            half = 50 * len(label.text) / width
            x, room = min(max(label.x, half - 1), 101 - half), half + 100 / width
            if all(x + room <= left or x - room >= right for left, right in taken):
                taken.append((x - room, x + room))
                fitted.append((Label(round(x, 2), label.text), style))
    return fitted
