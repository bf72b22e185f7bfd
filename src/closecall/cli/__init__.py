"""The command line: a thin front over the public verbs."""

from typing import Annotated

import typer

from closecall import __version__
from closecall.cli.demo import demo
from closecall.cli.diff import diff
from closecall.cli.fuzz import fuzz
from closecall.cli.models import models
from closecall.cli.output import errors_as_messages
from closecall.cli.record import SCRIPT_TAKES_THE_REST, record
from closecall.cli.run import run
from closecall.cli.shrink import shrink
from closecall.cli.sweep import sweep

app = typer.Typer(
    help="Is the difference between two computations rounding or a bug, and where does it start?",
    epilog="Exit codes: 0 identical or rounding, 1 imprecise or different, "
    "2 bad input or any other failure, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)
app.command()(run)
app.command()(diff)
app.command()(models)
app.command(context_settings=SCRIPT_TAKES_THE_REST)(record)
app.command()(sweep)
app.command()(fuzz)
app.command()(shrink)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"closecall {__version__}")
        raise typer.Exit()


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        with errors_as_messages():
            app(prog_name="closecall")
    except typer.Exit as failure:
        raise SystemExit(failure.exit_code) from None
