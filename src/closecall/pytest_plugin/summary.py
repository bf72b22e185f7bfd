"""The list of written files at the end of a run."""

from pathlib import Path

import pytest

# An attribute of a test's outcome, which is what travels from an xdist worker to the terminal.
_WRITTEN = "closecall_written"


def note_written(outcome: pytest.TestReport, what: str, path: Path) -> None:
    vars(outcome).setdefault(_WRITTEN, []).append(f"{what}: {path}")


class Summary:
    def __init__(self) -> None:
        self._lines: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._lines.update(getattr(report, _WRITTEN, ()))

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._lines:
            terminalreporter.section("closecall")
            for line in sorted(self._lines):
                terminalreporter.line(line)
