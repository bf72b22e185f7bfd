"""A sweep as text: its conditions, then its grid with one mark for each outcome."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.text import Text

from closecall.types.finding import Verdict
from closecall.types.wording import printable

# With the names of the rows, the grid fits one screen.
COLUMNS, ROWS = 70, 16
_WIDTH, _LABEL_WIDTH = 100, 16
MARKS = {
    "identical": ("=", "green"),
    "rounding": ("~", "green"),
    "inconclusive": ("?", "yellow"),
    "raised": ("E", "yellow"),
    "hung": ("H", "red"),
    "crashed": ("C", "red"),
    "imprecise": ("I", "magenta"),
    "different": ("D", "red"),
}
_NOT_RUN = (".", "dim")


@dataclass(frozen=True)
class Picture:
    axis: str
    columns: Sequence[str]
    # Name -> the outcome in each column, or None where nothing ran.
    rows: Mapping[str, Sequence[str | None]]
    # Whether a mark stands for several cells.
    merged: bool


@dataclass(frozen=True)
class Sheet:
    verdict: Verdict
    summary: str
    lines: tuple[tuple[str, str], ...]
    picture: Picture | None


def styled(sheet: Sheet, width: int = _WIDTH) -> Text:
    room = max(min(width, _WIDTH) - _LABEL_WIDTH, _LABEL_WIDTH)
    text, previous = Text(), None
    text.append(sheet.verdict.upper(), style=f"bold {MARKS[sheet.verdict][1]}")
    text.append(f"  {sheet.summary}", style="bold")
    for label, line in sheet.lines:
        shown, previous = "" if label == previous else label, label
        text.append("\n" + f"  {shown}".ljust(_LABEL_WIDTH), style=MARKS.get(label, _NOT_RUN)[1])
        pieces = [printable(line)]
        # A condition stays on one line, so that it can be copied.
        if label not in MARKS:
            pieces = textwrap.wrap(pieces[0], room, break_long_words=False, break_on_hyphens=False)
        text.append(("\n" + " " * _LABEL_WIDTH).join(pieces))
    return text + _drawn(sheet.picture) if sheet.picture else text


def _drawn(picture: Picture) -> Text:
    names = [printable(name) for name in (picture.axis, *picture.rows)]
    columns = [printable(column) for column in picture.columns]
    indent, widest = max(map(len, names)) + 2, max(map(len, columns)) + 1
    pitch = widest if widest * len(columns) <= COLUMNS else max(COLUMNS // len(columns), 1)
    every = 1 if pitch >= widest else -(-widest // pitch) + 1
    scale = "".join(column.ljust(every * pitch) for column in columns[::every])
    text = Text()
    text.append(f"\n\n  {names[0]:<{indent}}{scale.rstrip()}", style="dim")
    for name, row in zip(names[1:], picture.rows.values(), strict=True):
        text.append(f"\n  {name:<{indent}}")
        for label in row:
            mark, colour = MARKS[label] if label else _NOT_RUN
            text.append(mark.ljust(pitch), style=colour)
        text.rstrip()
    seen = {label for row in picture.rows.values() for label in row}
    legend = [f"{mark} {label}" for label, (mark, _) in MARKS.items() if label in seen]
    legend += [f"{_NOT_RUN[0]} not run"] * (None in seen)
    legend += ["(a mark is the worst of its cells)"] * picture.merged
    text.append("\n  " + "   ".join(legend), style="dim")
    return text
