"""Several spellings of one computation."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from closecall.align.names import Names
from closecall.backends.registry import open_side
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_job, make_options
from closecall.judge.driver import drive
from closecall.report.report import Report
from closecall.spellings.derivatives import definitions
from closecall.spellings.judging import judge_spellings
from closecall.spellings.summary import conclude, worst_of
from closecall.types.errors import Error


def compare_many(
    sides: Mapping[str, Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    seed: int = 0,
) -> Report:
    """Group sides by their bits, and show the ops, forward and backward, in which they differ.

        report = closecall.compare_many({"loop": loop, "einsum": einsum, "bmm": bmm}, (a, b))
        report.groups  # [["loop"], ["einsum", "bmm"]]

    The first side is the reference, and the verdict is the worst of the others against it.
    The options are those of `compare`.
    """
    if not isinstance(sides, Mapping) or not all(isinstance(name, str) for name in sides):
        raise Error('sides must map names to sides, as in {"eager": model, "traced": traced}.')
    if len(sides) < 2:
        raise Error("sides needs two entries or more. To test one side alone, use compare_runs.")
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    options = make_options(backward=backward, names=names, min_effect=min_effect)
    with ExitStack() as stack:
        opened = {
            name: stack.enter_context(open_side(f"side {name!r}", side, job))
            for name, side in sides.items()
        }
        spellings = drive(judge_spellings(opened, options))
    worst = worst_of(spellings)
    trial = Trial((sides[worst.against], sides[worst.name]), job, worst.options)
    worst = dataclasses.replace(worst, finding=trial.diagnosed(worst.finding))
    spellings = [worst if spelling.name == worst.name else spelling for spelling in spellings]
    return Report(conclude(spellings, definitions))
