"""`closecall diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import closecall
from closecall.cli.output import JsonOption, OutputOption, answer

if TYPE_CHECKING:
    from closecall.report.report import Report


def diff(
    reference: Annotated[str, typer.Argument(help="A checkpoint, an array or a recording.")],
    candidate: Annotated[str, typer.Argument(help="The one to check against it, in any format.")],
    key: Annotated[
        list[str] | None,
        typer.Option(
            help="The part to compare, such as ema or state_dict.model; '.' for everything. "
            "Give it twice for one key per side."
        ),
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Rebuild pickled objects, which runs code.")
    ] = False,
    as_json: JsonOption = False,
    output: OutputOption = None,
) -> None:
    """Compare two checkpoints, arrays or recorded runs."""

    def study() -> "Report":
        from closecall.recordings import is_recorded

        if key and len(key) > 2:
            raise closecall.Error(f"--key was given {len(key)} times. Give it once, or twice.")
        if output and output.resolve() in (Path(reference).resolve(), Path(candidate).resolve()):
            raise closecall.Error(f"--output would overwrite {output}. Choose another file.")
        if is_recorded(reference) or is_recorded(candidate):
            if key:
                raise closecall.Error(
                    "--key picks a part of a checkpoint. Leave it out for recordings."
                )
            return closecall.compare_recordings(reference, candidate)
        keys = (key[0], key[-1]) if key else None
        return closecall.compare_state(reference, candidate, key=keys, trust=trust)

    answer(study, as_json, output)
