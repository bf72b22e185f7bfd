"""Cutting a failing pair down to a script for a bug report."""

import itertools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from closecall.align.names import Names
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_job, make_options
from closecall.host.progress import Progress
from closecall.report.report import Report
from closecall.shrinking.bench import Bench, Outcome
from closecall.shrinking.pairs import is_at
from closecall.shrinking.program import Unshrinkable
from closecall.shrinking.reproducer import Reproducer
from closecall.shrinking.script import Script, write_script
from closecall.shrinking.sizes import smaller
from closecall.shrinking.starts import Start, starts
from closecall.shrinking.values import plainer
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import count, size

# Each can cost a fresh process; when this many have not reproduced, the next will not either.
_STARTS_TRIED = 4


def shrink(
    reference: Any,
    candidate: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss: Callable[[Any], Any] | None = None,
    select: Callable[[Any], Any] | None = None,
    backward: bool | None = None,
    names: Names | None = None,
    min_effect: float = 0.0,
    seed: int = 0,
    budget: float = 60.0,
) -> Reproducer:
    """Cut a failing pair down to a short script that fails for the same reason.

        closecall.shrink(model, ported_model, (x,)).save("bug.py")

    The arguments are those of `compare`. `budget` is the seconds spent on making the script
    smaller; the first comparison and the check in a fresh process come on top.
    """
    if (
        isinstance(budget, bool)
        or not isinstance(budget, numbers.Real)
        or math.isnan(budget)
        or budget < 0
    ):
        raise Error(f"budget is {budget!r}. Give a number of seconds, from 0 up.")
    job = make_job(args, kwargs, loss=loss, select=select, backward=backward, seed=seed)
    options = make_options(backward=backward, names=names, min_effect=min_effect)
    trial = Trial((reference, candidate), job, options)
    finding = trial.diagnosed(trial.judge())
    if finding.passed:
        raise Error(
            f"There is nothing to shrink: the pair passes, with the verdict {finding.verdict}. "
            "Give arguments on which compare() fails."
        )
    try:
        with Progress() as progress:
            script, lines = _search(trial, finding, Bench(budget, progress))
    except Unshrinkable as reason:
        return Reproducer(Report(finding), None, [f"{reason}."])
    except SideError as error:
        return Reproducer(Report(finding), None, [f"a side cannot be recorded. {error}"])
    return Reproducer(Report(finding), script, lines)


def _search(trial: Trial, finding: Finding, bench: Bench) -> tuple[Script, list[str]]:
    if finding.verdict is Verdict.INCONCLUSIVE:
        raise Unshrinkable("the verdict is inconclusive, so there is no known fault to keep")
    if finding.culprit and finding.culprit.phase == "state":
        raise Unshrinkable(
            f"the sides differ before any op runs, in {finding.culprit.tensor or 'their state'}; "
            "compare_state says how"
        )
    reason = (
        "run again, the recorded ops do not show the fault well above their rounding; it may "
        "lie in a backend flag, in Python's own arithmetic, or in the shape or type of a result"
    )
    for start in itertools.islice(starts(trial, finding, bench), _STARTS_TRIED):
        sized = smaller(start.outcome, bench)
        forms = {id(form): form for form in (plainer(sized, bench), sized, start.outcome)}
        for outcome in forms.values():
            piece = outcome.piece
            if piece.runner is None and (verdict := bench.verdict(piece)) is not finding.verdict:
                reason = f"the ops that were cut out are judged {verdict}, not {finding.verdict}"
                continue
            notes = _notes(outcome, finding)
            script = write_script(outcome, finding, notes)
            bench.progress.say("running the script in a fresh process")
            if (problem := script.problem()) is None:
                late = (
                    ["the budget ran out, so a smaller script may exist"] if bench.ran_out else []
                )
                return script, _summary(script, outcome, start, [*notes, *late])
            reason = f"a script was made, but in a fresh process {problem}"
    raise Unshrinkable(reason)


def _notes(outcome: Outcome, finding: Finding) -> list[str]:
    piece, notes = outcome.piece, []
    steps = (step for program in piece.programs for step in program.steps)
    if not any(is_at(step, finding.culprit) for step in steps):
        notes.append("these ops are not at the place that the report names")
    if piece.runner and piece.runner.kind == "onnx":
        notes.append("the script exports the ops afresh and does not read the ONNX file")
    return notes


def _summary(script: Script, outcome: Outcome, start: Start, notes: list[str]) -> list[str]:
    piece, lines = outcome.piece, count(script.lines, "line")
    where = f", in a file of {len(script.data):,} bytes" if script.data else ""
    arithmetic = "in float64" if piece.wide else f"where rounding is {size(outcome.noise)}"
    return [
        f"a script of {lines} fails at its assertion in a fresh process.",
        f"Ops     {piece.ops:,} of {start.ops:,}",
        f"Inputs  {piece.elements:,} of {count(start.outcome.piece.elements, 'element')}{where}",
        f"Gap     {size(outcome.gap)} {arithmetic}",
        *(f"Note    {note}" for note in notes),
    ]
