"""`closecall shrink`."""

from pathlib import Path
from typing import Annotated

import typer

from closecall.cli.output import EXIT_INCONCLUSIVE, errors_as_messages, stdout_to_stderr
from closecall.types.wording import printable


def shrink(
    case: Annotated[
        Path, typer.Argument(help="A Python file whose case() returns the arguments of compare.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The script to write, as .py.")],
    budget: Annotated[
        float | None, typer.Option(help="Seconds to spend on making it smaller; 60 by default.")
    ] = None,
) -> None:
    """Cut a failing case down to a short script for a bug report.

    Exits with 0 once the script is written, and with 3 if no script could be made.
    """
    from closecall.shrinking.case_file import shrink_case_file

    with errors_as_messages():
        with stdout_to_stderr():
            reproducer = shrink_case_file(case, output, budget)
        print(reproducer)
        if not reproducer.verified:
            raise typer.Exit(EXIT_INCONCLUSIVE)
        for path in reproducer.save(output):
            print(f"  Wrote   {printable(str(path))}")
