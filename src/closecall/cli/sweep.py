"""`closecall sweep`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from closecall.cli.output import (
    EXIT_BAD_INPUT,
    EXIT_INCONCLUSIVE,
    JsonOption,
    OutputOption,
    answer,
)
from closecall.types.finding import Verdict

if TYPE_CHECKING:
    from closecall.sweeps.result import Sweep


def sweep(
    case: Annotated[
        Path, typer.Argument(help="A Python file with case(**point), and AXES or ENV or both.")
    ],
    as_json: JsonOption = False,
    output: OutputOption = None,
    resume: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep each finished cell here, and skip those it has."),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the cells on this Dask scheduler.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="When a cell counts as hung; 600 unless given."),
    ] = None,
    max_cells: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The largest grid to finish if no fault shows; 10000 unless given."
        ),
    ] = None,
) -> None:
    """Run a case over its axes, and say when each verdict occurs."""
    from closecall.sweeps.case_file import sweep_case_file

    done: list[Sweep] = []

    def study() -> Sweep:
        given = {"resume": resume, "timeout": timeout, "max_cells": max_cells}
        options = {name: value for name, value in given.items() if value is not None}
        done.append(sweep_case_file(case, scheduler=scheduler, **options))
        return done[0]

    try:
        answer(study, as_json, output)
    except typer.Exit as ending:
        # `run` gives this code for a case that raises.
        if ending.exit_code == EXIT_INCONCLUSIVE and not all(
            isinstance(cell.verdict, Verdict) for cell in done[0].cells
        ):
            raise typer.Exit(EXIT_BAD_INPUT) from None
        raise
