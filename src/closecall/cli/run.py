"""`closecall run`."""

from pathlib import Path
from typing import Annotated

import typer

from closecall.cli.output import JsonOption, OutputOption, answer


def run(
    case: Annotated[
        Path, typer.Argument(help="A Python file whose case() returns the arguments of compare.")
    ],
    as_json: JsonOption = False,
    output: OutputOption = None,
) -> None:
    """Run the comparison that a case file describes."""
    from closecall.comparison.cases import run_case_file

    answer(lambda: run_case_file(case), as_json, output)
