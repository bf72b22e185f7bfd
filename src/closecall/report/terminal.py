"""The report for a terminal: coloured there, plain anywhere else."""

import textwrap

from rich.text import Text

from closecall.report.lines import TABLE_ROWS_SHOWN, cell, headline, labelled_lines
from closecall.types.finding import Finding, Table, Verdict
from closecall.types.wording import printable

_WIDTH = 100
_LABEL_WIDTH = 16
# Under a pass, a long table shows only its head, or two of them would push the verdict off screen.
_ROWS_UNDER_A_PASS = 5
_COLOURS = {
    Verdict.IDENTICAL: "green",
    Verdict.ROUNDING: "green",
    Verdict.INCONCLUSIVE: "yellow",
    Verdict.IMPRECISE: "magenta",
    Verdict.DIFFERENT: "red",
}


def styled(finding: Finding, width: int = _WIDTH) -> Text:
    room = max(min(width, _WIDTH) - _LABEL_WIDTH, _LABEL_WIDTH)
    text = Text()
    text.append(finding.verdict.upper(), style=f"bold {_COLOURS[finding.verdict]}")
    text.append(f"  {printable(headline(finding))}", style="bold")
    for label, line in labelled_lines(finding):
        text.append("\n" + f"  {label}".ljust(_LABEL_WIDTH), style="dim")
        # Paths and module names stay whole, so that they can be clicked and searched for.
        pieces = textwrap.wrap(line, room, break_long_words=False, break_on_hyphens=False)
        text.append(("\n" + " " * _LABEL_WIDTH).join(pieces))
    for table in finding.tables:
        text.append(f"\n\n  {printable(table.title)}", style="bold")
        is_aside = finding.passed and len(table.rows) > TABLE_ROWS_SHOWN
        header, *rows = aligned(table, _ROWS_UNDER_A_PASS if is_aside else TABLE_ROWS_SHOWN)
        text.append(f"\n  {header}", style="dim")
        text.append("".join(f"\n  {row}" for row in rows))
    return text


def plain(finding: Finding) -> str:
    return styled(finding).plain


def aligned(table: Table, most: int = TABLE_ROWS_SHOWN) -> list[str]:
    shown = [[cell(value) for value in row] for row in (table.columns, *table.rows[:most])]
    hidden = len(table.rows) - most
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    return [*lines, f"... and {hidden:,} more"] if hidden > 0 else lines
