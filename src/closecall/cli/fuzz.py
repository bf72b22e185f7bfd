"""`closecall fuzz`."""

from pathlib import Path
from typing import Annotated

import typer

from closecall.cli.output import JsonOption, OutputOption, answer


def fuzz(
    case: Annotated[
        Path, typer.Argument(help="A Python file whose case() returns the arguments of compare.")
    ],
    as_json: JsonOption = False,
    output: OutputOption = None,
    budget: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="How long to search; 60 unless given.")
    ] = None,
    failing: Annotated[
        Path | None,
        typer.Option(
            "--case", metavar="FILE", help="Write the variation that fails as a case file."
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the trials on this Dask scheduler.")
    ] = None,
) -> None:
    """Vary a case's inputs and weights, and say when it fails."""
    from closecall.fuzzing.case_file import fuzz_case_file

    options = {} if budget is None else {"budget": budget}
    answer(
        lambda: fuzz_case_file(case, failing=failing, scheduler=scheduler, **options),
        as_json,
        output,
    )
