"""The end of a run: what the passing comparisons left out, and the files that were written."""

from pathlib import Path

import pytest

from closecall.types.wording import count, printable

# Attributes of a test's outcome, which is what travels from an xdist worker to the terminal.
_WRITTEN = "closecall_written"
_LIMITS = "closecall_limits"
# Keeps the summary on one screen, unless pytest is verbose.
_LIMITS_SHOWN = 20


def note_written(outcome: pytest.TestReport, what: str, path: Path) -> None:
    vars(outcome).setdefault(_WRITTEN, []).append(f"{what}: {path}")


def note_limits(outcome: pytest.TestReport, sentences: list[str]) -> None:
    if sentences:
        vars(outcome)[_LIMITS] = sentences


class Summary:
    def __init__(self) -> None:
        self._written: set[str] = set()
        # Sentence -> the tests that passed with that limit.
        self._limits: dict[str, set[str]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._written.update(getattr(report, _WRITTEN, ()))
        for sentence in getattr(report, _LIMITS, ()):
            self._limits.setdefault(sentence, set()).add(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if lines := [*self._on_limits(terminalreporter.verbosity > 0), *sorted(self._written)]:
            terminalreporter.section("closecall")
            for line in lines:
                terminalreporter.line(line)

    def _on_limits(self, verbose: bool) -> list[str]:
        lines: list[str] = []
        for sentence, tests in sorted(self._limits.items()):
            first, *others = sorted(tests)
            more = f" and {count(len(others), 'other test')}" * bool(others)
            names = (first, *others) if verbose else (first + more,)
            lines += (printable(f"{name} passed. {sentence}") for name in names)
        if verbose or len(lines) <= _LIMITS_SHOWN:
            return lines
        return [*lines[:_LIMITS_SHOWN], f"-v shows {len(lines) - _LIMITS_SHOWN:,} more"]
