"""Cutting a failing pair down to a script for a bug report."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from closecall.align.names import Names
from closecall.backends.trial import Trial
from closecall.comparison.arguments import make_job, make_options
from closecall.host.progress import Progress
from closecall.report.report import Report
from closecall.shrinking.guesses import is_at
from closecall.shrinking.program import Unshrinkable
from closecall.shrinking.reproducer import Reproducer
from closecall.shrinking.running import Outcome
from closecall.shrinking.script import Script, write_script
from closecall.shrinking.sizes import smaller
from closecall.shrinking.starts import Start, starts
from closecall.shrinking.trials import Trials
from closecall.shrinking.values import plainer
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.wording import count, size

# Each can cost a fresh process; when this many have not reproduced, the next will not either.
_STARTS_TRIED = 4
_FAULTS = (Verdict.IMPRECISE, Verdict.DIFFERENT)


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
    smaller; the first comparison and the check in a fresh process come on top. Smaller sizes are
    tried in a worker process, where a kernel that crashes or hangs on them does no harm.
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
        with Progress() as progress, contextlib.ExitStack() as stack:
            script, lines = _search(trial, finding, Trials(budget, progress, stack))
    except Unshrinkable as reason:
        return Reproducer(Report(finding), None, [f"{reason}."])
    except SideError as error:
        return Reproducer(Report(finding), None, [f"a side cannot be recorded. {error}"])
    return Reproducer(Report(finding), script, lines)


def _search(trial: Trial, finding: Finding, trials: Trials) -> tuple[Script, list[str]]:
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
    for start in itertools.islice(starts(trial, finding, trials), _STARTS_TRIED):
        sized = smaller(start.outcome, trials)
        forms = {id(form): form for form in (plainer(sized, trials), sized, start.outcome)}
        for outcome in forms.values():
            verdict = trials.verdict(outcome.snippet)
            # A compiler's or a runtime's fault has no exact values, so its size decides its name.
            same = _FAULTS if outcome.snippet.runner else (finding.verdict,)
            if verdict not in same:
                reason = f"the ops that were cut out are judged {verdict}, not {finding.verdict}"
                continue
            notes = _notes(outcome, finding)
            script = write_script(outcome, finding, notes)
            trials.progress.say("running the script in a fresh process")
            if (problem := script.problem()) is None:
                return script, _summary(script, outcome, start, [*notes, *_on_search(trials)])
            reason = f"a script was made, but in a fresh process {problem}"
    raise Unshrinkable("; ".join((reason, *_on_search(trials))))


def _on_search(trials: Trials) -> Iterator[str]:
    if trials.ran_out:
        yield "the budget ran out, so a longer search may do better"
    if trials.lost:
        yield f"{count(trials.lost, 'trial')} crashed or hung"


def _notes(outcome: Outcome, finding: Finding) -> list[str]:
    snippet, notes = outcome.snippet, []
    steps = (step for program in snippet.programs for step in program.steps)
    if not any(is_at(step, finding.culprit) for step in steps):
        notes.append("these ops are not at the place that the report names")
    if snippet.runner and snippet.runner.kind == "onnx":
        notes.append("the script exports the ops afresh and does not read the ONNX file")
    return notes


def _summary(script: Script, outcome: Outcome, start: Start, notes: list[str]) -> list[str]:
    snippet, lines = outcome.snippet, count(script.lines, "line")
    where = f", in a file of {len(script.data):,} bytes" if script.data else ""
    at_first = count(start.outcome.snippet.elements, "element")
    arithmetic = "in float64" if snippet.wide else f"where rounding is {size(outcome.noise)}"
    return [
        f"a script of {lines} fails at its assertion in a fresh process.",
        f"Ops     {snippet.ops:,} of {start.ops:,}",
        f"Inputs  {snippet.elements:,} of {at_first}{where}",
        f"Gap     {size(outcome.gap)} {arithmetic}",
        *(f"Note    {note}" for note in notes),
    ]
