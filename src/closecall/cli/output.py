"""What every command shares: output options, error messages and exit codes."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from closecall.types.errors import Error, SideError
from closecall.types.finding import Verdict
from closecall.types.wording import printable

if TYPE_CHECKING:
    from closecall.report.report import Report
    from closecall.sweeps.result import Sweep

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INCONCLUSIVE = 1, 2, 3

JsonOption = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
OutputOption = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="Also save the report, as .json, .md or .html."),
]


def answer(study: Callable[[], Report | Sweep], as_json: bool, output: Path | None) -> NoReturn:
    """Run a study, print and save its report, and exit with the verdict's code."""
    with errors_as_messages():
        from closecall.report.report import formatter_for

        if output:
            formatter_for(output)
        with stdout_to_stderr():
            report = study()
        if as_json:
            print(json.dumps(report.to_dict(), indent=2))
        else:
            show(report)
        if output:
            report.save(output)
    if report.passed:
        raise typer.Exit()
    raise typer.Exit(EXIT_INCONCLUSIVE if report.verdict is Verdict.INCONCLUSIVE else EXIT_FAILED)


def show(report: Report | Sweep) -> None:
    from rich.console import Console

    if sys.stdout.isatty():
        Console().print(report, soft_wrap=True)
    else:
        print(report)


@contextlib.contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except Error as error:
        lines = [f"closecall: {error}"]
        if isinstance(error, SideError) and error.__cause__:
            lines += _user_frames(error.__cause__)
        for line in "\n".join(lines).splitlines():
            print(printable(line), file=sys.stderr)
        raise typer.Exit(EXIT_BAD_INPUT) from None
    except (typer.Exit, typer.Abort):
        raise
    except Exception as error:
        # Left to Python it would exit with 1, which means "different".
        print(printable(f"closecall: {_unexpected(error)}"), file=sys.stderr)
        raise typer.Exit(EXIT_BAD_INPUT) from None


def _unexpected(error: Exception) -> str:
    from closecall.shadow.private import is_out_of_memory

    text = ": ".join(filter(None, (type(error).__name__, str(error).partition("\n")[0])))
    if is_out_of_memory(error):
        return f"Ran out of memory ({text}). Try smaller inputs, or a part of the model."
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"Stopped without a verdict by {text} (at {last.filename}:{last.lineno})."


def _user_frames(error: BaseException) -> list[str]:
    """The lines of the user's own code that led to the error."""
    own_files = (str(Path(__file__).parents[1]) + os.sep, "<frozen")
    return [
        f"  {frame.filename}:{frame.lineno}, in {frame.name}: {frame.line}"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(own_files)
        and f"{os.sep}torch{os.sep}" not in frame.filename
    ]


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Whatever user code prints, from Python or C, must not end up inside the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
