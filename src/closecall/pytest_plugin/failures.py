"""Finding the reports behind a failed test, showing them and saving them."""

import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from closecall.host.atomic import make_folder
from closecall.pytest_plugin.names import file_stem
from closecall.pytest_plugin.summary import note_written
from closecall.types.errors import Error

# One test can fail several times: in subtests, in its teardown, or when it is run again.
_SAVED_SO_FAR = pytest.StashKey[int]()


def attach_reports(
    outcome: pytest.TestReport, error: BaseException, item: pytest.Item, folder: Path | None
) -> None:
    reports = [cause.report for cause in _causes(error) if _is_report(vars(cause).get("report"))]
    if not reports:
        # `assert report.passed` shows only a few characters of the report.
        reports = _failed_in_locals(error)
        outcome.sections += [("closecall report", str(report)) for report in reports]
    if folder is None:
        return
    for report in reports:
        number = item.stash[_SAVED_SO_FAR] = item.stash.get(_SAVED_SO_FAR, 0) + 1
        path = folder / f"{file_stem(item.nodeid)}{f'-{number}' if number > 1 else ''}.html"
        try:
            make_folder(folder)
            report.save(path)
        except Error as failure:
            outcome.sections.append(("closecall", str(failure)))
        else:
            note_written(outcome, str(report.verdict), path)


def _causes(error: BaseException) -> Iterator[Any]:
    """The exception, those that led to it, and those that it groups."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (cause := pending.pop(0)) is not None and id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            pending += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
            pending.append(cause.__cause__ if cause.__suppress_context__ else cause.__context__)


def _failed_in_locals(error: BaseException) -> list[Any]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not isinstance(error, AssertionError):
        return []
    held = {id(value): value for value in frames[-1].f_locals.values() if _is_report(value)}
    return [report for report in held.values() if not report.passed]


def _is_report(value: object) -> bool:
    """By name: importing the classes would cost every failing test that never used closecall."""
    kind = type(value)
    return kind.__name__ in ("Report", "Sweep") and kind.__module__.startswith("closecall.")
