"""A report to paste into an issue. The user's text stays in fences, where nothing is markup."""

import re
from collections.abc import Iterator

from closecall.report import terminal
from closecall.report.tables import environment_table, tensor_table
from closecall.types.finding import Finding, Verdict
from closecall.types.pictures import Environments
from closecall.types.wording import printable

# The terminal report already speaks of the worst tensor.
_FEWEST_LISTED = 2


def as_markdown(finding: Finding) -> str:
    title = f"closecall: {finding.verdict}"
    return document(title, terminal.plain(finding), finding.environments, *_evidence(finding))


def document(title: str, answer: str, environments: Environments, *sections: str) -> str:
    parts = [f"## {title}", _fenced(answer), *sections]
    if environments:
        table = environment_table(environments)
        parts.append(_folded(table.title, terminal.aligned(table, len(table.rows))))
    return "\n\n".join(parts) + "\n"


def _evidence(finding: Finding) -> Iterator[str]:
    for excerpt in finding.pictures.excerpts:
        title = f"{excerpt.title}: " * (len(finding.pictures.excerpts) > 1)
        lines = [f"# {title}{printable(excerpt.place)}"] + [
            printable(line) + "  # <-- here" * (number in excerpt.marked_lines)
            for number, line in enumerate(excerpt.lines, excerpt.first_line)
        ]
        yield _fenced("\n".join(lines), "python")
    unequal = [tensor for tensor in finding.tensors if tensor.verdict is not Verdict.IDENTICAL]
    if len(unequal) >= _FEWEST_LISTED:
        yield _folded("Tensors, worst verdict first", terminal.aligned(tensor_table(unequal)))


def _fenced(text: str, language: str = "text") -> str:
    # A fence longer than any run of backticks inside keeps the user's names from closing it.
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _folded(title: str, lines: list[str]) -> str:
    body = _fenced("\n".join(lines))
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
