"""A fault that only compiled code has: which side has it, and whether it is the compiler's."""

import contextlib
import dataclasses

from closecall.backends.compile.bench import SECONDS_ALLOWED, Bench
from closecall.backends.compile.private import noticing_compiled_code
from closecall.backends.compile.search import Search
from closecall.backends.registry import open_side
from closecall.backends.symptom import Symptom, find_symptom
from closecall.backends.trial import Trial
from closecall.host.progress import Progress
from closecall.shadow.escapes import uncompiled
from closecall.types.errors import Error
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import Kind, RunRequest, Side
from closecall.types.wording import some


def diagnose(finding: Finding, trial: Trial) -> Finding | None:
    """None unless a side runs compiled code, and its source would have passed."""
    if not _may_be_the_compiler(finding):
        return None
    # The finding stands without a diagnosis, whatever a further run of a side does.
    with contextlib.suppress(Error), contextlib.ExitStack() as stack:
        progress = stack.enter_context(Progress())
        suspects = []
        for index in (CANDIDATE, REFERENCE):
            if callable(trial.given[index]):
                progress.say(f"comparing the {ROLES[index]} with its uncompiled source")
                side = stack.enter_context(open_side(ROLES[index], trial.given[index], trial.job))
                if symptom := _symptom(side, finding, trial):
                    suspects.append((index, side, symptom))
        if not suspects:
            return None
        with uncompiled():
            # That the compiler does not run is meant here, so only the tensors count.
            if not all(tensor.verdict.safe for tensor in trial.judge().tensors):
                return None
        index, side, symptom = max(suspects, key=lambda found: max(found[2].wrong.values()))
        bench = Bench(side, symptom, progress)
        found = Search(finding, bench, trial, index).run()
        return dataclasses.replace(found, notes=(*found.notes, *_left_out(bench)))
    return None


def _may_be_the_compiler(finding: Finding) -> bool:
    """A custom op hides a compiler's fault from the judge, which then has no exact difference."""
    if finding.verdict not in (Verdict.DIFFERENT, Verdict.IMPRECISE):
        return False
    unsafe = [tensor for tensor in finding.tensors if not tensor.verdict.safe]
    return finding.in_runtime or not any(t.exact_difference or t.kind == "state" for t in unsafe)


def _symptom(side: Side, finding: Finding, trial: Trial) -> Symptom | None:
    backward = any(tensor.kind == Kind.GRADIENT for tensor in finding.tensors)
    for warm in (False, True):
        request = RunRequest(backward=backward and trial.options.backward is not False, warm=warm)
        with noticing_compiled_code() as usage:
            compiled = side.run(request)
        if not usage.ran_a_graph:
            return None
        symptom = find_symptom(side, request, compiled, finding)
        if symptom or not compiled.remembers:
            return symptom
    return None


def _left_out(bench: Bench) -> list[str]:
    reasons = (
        (f"not tried, as {SECONDS_ALLOWED} s were up", bench.skipped),
        ("could not be tried, as they raised", bench.failed),
    )
    return [f"{reason}: {some(dict.fromkeys(tests))}" for reason, tests in reasons if tests]
