"""The public face of a finding."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rich.console import Console, ConsoleOptions, RenderResult

from closecall.host import passes
from closecall.host.atomic import write_atomically
from closecall.report import documents, markdown, page, terminal
from closecall.report.surroundings import with_surroundings
from closecall.types.errors import Error
from closecall.types.finding import Culprit, Finding, TensorFinding, Verdict

_FORMATS: dict[str, Callable[[Finding], str]] = {
    ".json": lambda finding: json.dumps(documents.as_data(finding), indent=2) + "\n",
    ".md": markdown.as_markdown,
    ".html": page.report_page,
}


def formatter_for(path: Path) -> Callable[[Finding], str]:
    if path.suffix.lower() not in _FORMATS:
        raise Error(f"Cannot tell a format from {path}. End the name in {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


class Report:
    """The answer of a study. Print it, or read `verdict`, `passed` and `culprit`."""

    def __init__(self, finding: Finding) -> None:
        self._finding = with_surroundings(finding)
        passes.announce(finding)

    @property
    def verdict(self) -> Verdict:
        return self._finding.verdict

    @property
    def passed(self) -> bool:
        """True for `identical` and `rounding`, and for other maths that `min_effect` accepts."""
        return self._finding.passed

    @property
    def culprit(self) -> Culprit | None:
        return self._finding.culprit

    @property
    def cause(self) -> str | None:
        """Why the sides differ; for `inconclusive`, what could not be compared."""
        gaps = self._finding.coverage.gaps if self.verdict is Verdict.INCONCLUSIVE else ()
        return self._finding.cause or "; ".join(gap.what for gap in gaps) or None

    @property
    def tensors(self) -> tuple[TensorFinding, ...]:
        return self._finding.tensors

    @property
    def notes(self) -> tuple[str, ...]:
        return self._finding.notes

    @property
    def groups(self) -> list[list[str]]:
        """Names of sides that agree bit for bit, where a study has several."""
        return [list(group) for group in self._finding.groups]

    def to_dict(self) -> dict[str, Any]:
        return documents.as_data(self._finding)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .json, .md or .html file, atomically."""
        target = Path(path)
        write_atomically(target, formatter_for(target)(self._finding).encode())

    def __str__(self) -> str:
        return terminal.plain(self._finding)

    __repr__ = __str__

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield terminal.styled(self._finding, options.max_width)

    def _repr_html_(self) -> str:
        return page.framed(page.report_page(self._finding), str(self))

    def __bool__(self) -> NoReturn:
        raise TypeError("A Report has no truth value. Use report.passed or report.verdict.")


def finding_of(report: Report) -> Finding:
    """For a study that is made of other studies."""
    return report._finding
