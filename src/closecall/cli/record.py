"""`closecall record`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from closecall.cli.output import errors_as_messages
from closecall.types.wording import printable

# What follows the script's name is the script's, options included.
SCRIPT_TAKES_THE_REST = {"allow_interspersed_args": False}


def record(
    output: Annotated[Path, typer.Option("--output", "-o", help="The recording to write.")],
    script: Annotated[Path, typer.Argument(help="A Python script that calls a torch module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    steps: Annotated[
        int,
        typer.Option(
            min=1, help="Stop the script after this many optimizer steps, or calls of its model."
        ),
    ] = 3,
    skip: Annotated[
        int, typer.Option(min=0, help="Run this many steps unobserved before recording.")
    ] = 0,
) -> None:
    """Run an unchanged script and record it, for `closecall diff`."""
    from closecall.recordings import record_script

    with errors_as_messages():
        written = record_script(script, arguments or (), output, steps, skip)
    print(printable(f"closecall: wrote {written}"), file=sys.stderr)
