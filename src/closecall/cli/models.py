"""`closecall models`."""

from typing import TYPE_CHECKING, Annotated

import typer

import closecall
from closecall.cli.output import JsonOption, OutputOption, answer

if TYPE_CHECKING:
    from closecall.report.report import Report

_PER_SIDE = "Give it twice for one per side."


def models(
    reference: Annotated[str, typer.Argument(help="A folder, a hub id or a PEFT adapter.")],
    candidate: Annotated[
        str, typer.Argument(help="One of those, a .gguf or .onnx file, or a server's URL.")
    ],
    prompt: Annotated[
        list[str] | None, typer.Option(help="A text to run in place of the built-in one.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(help=f"Such as float32 or bfloat16. {_PER_SIDE}")
    ] = None,
    attention: Annotated[
        list[str] | None, typer.Option(help=f"Such as eager or sdpa. {_PER_SIDE}")
    ] = None,
    device: Annotated[list[str] | None, typer.Option(help=f"Such as cuda. {_PER_SIDE}")] = None,
    precision: Annotated[
        str | None, typer.Option(help="What a server computes in, such as float16 or int4.")
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Run the code that a model brings along.")
    ] = False,
    as_json: JsonOption = False,
    output: OutputOption = None,
) -> None:
    """Compare two language models.

    It checks their settings, tokenizer, weights, logits, cache and batching.
    """

    def study() -> "Report":
        return closecall.compare_models(
            reference,
            candidate,
            prompts=prompt or None,
            dtype=dtype or None,
            attention=attention or None,
            device=device or None,
            precision=precision,
            trust=trust,
        )

    answer(study, as_json, output)
