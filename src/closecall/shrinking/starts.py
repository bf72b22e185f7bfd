"""From a failing pair to the snippets that shrinking starts from, best first."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from closecall.backends import jax
from closecall.backends.compile import private
from closecall.backends.jax.arguments import with_tensors
from closecall.backends.onnx import as_onnx_file
from closecall.backends.torch.side import TorchSide
from closecall.backends.trial import Trial
from closecall.judge.accuracy import IMPRECISE
from closecall.shadow.escapes import uncompiled
from closecall.shrinking import assertion
from closecall.shrinking.assembly import assemble
from closecall.shrinking.cutting import cuts
from closecall.shrinking.program import Unshrinkable, cone, is_random, replay
from closecall.shrinking.regions import regions
from closecall.shrinking.replays import run_again
from closecall.shrinking.running import FLOAT64_NOISE, Outcome, arithmetic
from closecall.shrinking.snippet import Runner
from closecall.shrinking.taping import Taped, TapedSide
from closecall.shrinking.trials import Trials
from closecall.types.bits import same_bits
from closecall.types.errors import Error, SideError
from closecall.types.finding import Finding, Verdict
from closecall.types.precision import precision_of
from closecall.types.roles import ROLES
from closecall.types.trace import Key, Kind, RunRequest
from closecall.workers.spec import Process

# Wrong results mostly share their fault, and each takes a replay of both sides.
_RESULTS_TRIED = 3


class Start(NamedTuple):
    outcome: Outcome
    # How many ops led to the wrong result before the cut.
    ops: int


def starts(trial: Trial, finding: Finding, trials: Trials) -> Iterator[Start]:
    files = [as_onnx_file(side) is not None for side in trial.given]
    if all(files):
        raise Unshrinkable("both sides are ONNX files, and a script is cut from torch code")
    if any(files):
        yield from _for_runner(trial, files.index(False), Runner("onnx"), finding, trials)
    elif compiled := _compiled_side(trial):
        yield from _for_runner(trial, *compiled, finding, trials)
    else:
        for reference, candidate in _taped_calls(trial, _backward(finding)):
            for ends in _wrong_results(reference, candidate, finding)[:_RESULTS_TRIED]:
                for role, side, end in zip(ROLES, (reference, candidate), ends, strict=True):
                    _require_repeatable(role, side, end)
                yield from _between(reference, candidate, ends, finding, trials)


def _taped_calls(trial: Trial, backward: bool) -> Iterator[tuple[Taped, Taped]]:
    """The first call, and the second ones that its state could lead to."""

    def both(request: RunRequest) -> tuple[Taped, Taped]:
        reference = _taped(trial, 0, request)
        names = tuple(key.name for key in reference.results if key.kind is Kind.OUTPUT)
        return reference, _taped(trial, 1, dataclasses.replace(request, output_names=names))

    first = both(RunRequest(backward=backward))
    yield first
    if any(side.trace.remembers for side in first):
        yield both(RunRequest(backward=backward, warm=True))
    if any(side.trace.writes_state for side in first):
        # A full cache cannot be called again.
        with contextlib.suppress(SideError):
            yield both(RunRequest(backward=False, twice=True))


def _backward(finding: Finding) -> bool:
    wrong = {tensor.kind for tensor in finding.tensors if not tensor.verdict.safe}
    in_backward = finding.culprit is not None and finding.culprit.phase == "backward"
    return in_backward or wrong == {Kind.GRADIENT}


def _callable(trial: Trial, index: int) -> Any:
    side, role = trial.given[index], ROLES[index]
    if isinstance(side, torch.export.ExportedProgram):
        return side.module()
    if (
        isinstance(side, Process)
        or not callable(side)
        or jax.try_open(role, side, trial.job, contextlib.ExitStack())
    ):
        raise Unshrinkable(
            f"the {role} runs in another process or runtime, where its ops cannot be recorded"
        )
    return side


def _taped(trial: Trial, index: int, request: RunRequest) -> Taped:
    return TapedSide(ROLES[index], _callable(trial, index), with_tensors(trial.job)).tape(request)


def _wrong_results(reference: Taped, candidate: Taped, finding: Finding) -> list[tuple[int, int]]:
    """The two values of each, with the finding's own example first."""
    wrong = [
        Key(Kind(t.kind), t.name)
        for t in (finding.worst, *finding.tensors)
        if t and not t.verdict.safe and t.kind in list(Kind)
    ]
    wrong.sort(key=lambda key: key.kind is Kind.GRADIENT)
    found = []
    for key in dict.fromkeys(wrong):
        in_reference, in_candidate = (
            _result(reference, candidate, key),
            _result(candidate, reference, key),
        )
        if in_reference is not None and in_candidate is not None:
            found.append((in_reference, in_candidate))
    if not finding.tensors:
        found = [
            (v, candidate.results[k])
            for k, v in reference.results.items()
            if k in candidate.results
        ]
    return found


def _result(side: Taped, other: Taped, key: Key) -> int | None:
    if key in side.results:
        return side.results[key]
    if key.kind is Kind.AFTER:
        # This side left the tensor as it was.
        return next((v for v, held in enumerate(side.tape.values) if held.name == key.name), None)
    # A renamed tensor is known by its values.
    before = other.trace.state.tensors.get(key.name)
    for name, tensor in side.trace.state.tensors.items():
        if before is not None and same_bits(tensor, before) and Key(key.kind, name) in side.results:
            return side.results[Key(key.kind, name)]
    return None


def _require_repeatable(role: str, side: Taped, end: int) -> None:
    """A script of ops that leave out a kernel's own writes would fail, but for another reason."""
    tape = side.tape
    steps, leaves = cone(tape, end, lambda _: False)
    if not steps or any(is_random(tape.steps[index]) for index in steps):
        return
    real = next(side.trace.results[key].real for key, v in side.results.items() if v == end)
    with contextlib.suppress(RuntimeError, IndexError), arithmetic(wide=False):
        again = replay(tape, steps, {v: tape.values[v].real for v in leaves}, wide=False)[end]
        if assertion.gap(real, again) <= IMPRECISE * precision_of(real.dtype).roundoff:
            return
    raise Unshrinkable(
        f"the {role}'s ops give another result when they run again, so it depends on something "
        "else, such as a raw write or a backend flag; wrap a kernel in torch.library.custom_op"
    )


def _between(
    reference: Taped, candidate: Taped, ends: tuple[int, int], finding: Finding, trials: Trials
) -> Iterator[Start]:
    tapes = reference.tape, candidate.tape
    for wide in (True, False) if finding.verdict is Verdict.DIFFERENT else (False,):
        trials.progress.say("running both sides' ops again")
        try:
            with arithmetic(wide=wide):
                sides = run_again(tapes, ends, wide=wide)
        except (RuntimeError, IndexError):
            continue
        results = [side.values[side.end] for side in sides]
        noise = FLOAT64_NOISE if wide else precision_of(results[0].dtype).roundoff
        if results[0].shape != results[1].shape or assertion.gap(*results) <= IMPRECISE * noise:
            continue
        for shared, pair in cuts(sides, finding.culprit, noise, trials):
            exact = trials.start(assemble(shared, pair, wide=True)) if wide else None
            real = trials.start(assemble(shared, pair, wide=False))
            # The user's own dtype reads best, where its rounding leaves the gap as it is.
            if exact and exact.fails and not (real and real.fails and _agree(real, exact)):
                real = exact
            if real and real.fails and real.snippet.ops and (exact is None or exact.fails):
                yield Start(real, sum(len(side.steps) for side in sides))


def _agree(real: Outcome, exact: Outcome) -> bool:
    apart = max(
        assertion.gap(exact.expected, real.expected), assertion.gap(exact.actual, real.actual)
    )
    return apart * IMPRECISE < real.tolerance


def _compiled_side(trial: Trial) -> tuple[int, Runner] | None:
    """The side whose source is right and whose compiled code is not, and how it was compiled."""
    for index in (1, 0):
        side = TorchSide(ROLES[index], _callable(trial, index), with_tensors(trial.job))
        with private.noticing_compiled_code() as usage:
            side.run(RunRequest(backward=False))
        if usage.ran_a_graph:
            break
    else:
        return None
    with uncompiled():
        if not trial.judge().verdict.safe:
            return None
    backends: list[private.Backend] = []

    def notice(backend: private.Backend) -> private.Backend:
        backends.append(backend)
        return lambda graph, _: graph.forward

    with contextlib.suppress(Error), private.Diversion(notice).active():
        side.run(RunRequest(backward=False))
    name = private.backend_name(backends[0]) if backends else "inductor"
    if name not in torch.compiler.list_backends(exclude_tags=()):
        raise Unshrinkable(f"the fault is in the backend {name}, which a script cannot name")
    options: dict[str, Any] = {} if name == "inductor" else {"backend": name}
    if backends and (settings := private.inductor_options(backends[0])):
        options["options"] = dict(settings)
    return index, Runner("compile", options)


def _for_runner(
    trial: Trial, index: int, runner: Runner, finding: Finding, trials: Trials
) -> Iterator[Start]:
    taped = _taped(trial, index, RunRequest(backward=False))
    wrong = {(t.kind, t.name) for t in finding.tensors if not t.verdict.safe}
    keys = sorted(taped.results, key=lambda key: key not in wrong)
    for end in (taped.results[key] for key in keys[:_RESULTS_TRIED]):
        for snippet in regions(taped.tape, end, finding.culprit, runner):
            outcome = trials.start(snippet)
            if outcome and outcome.fails:
                yield Start(outcome, len(cone(taped.tape, end, lambda _: False)[0]))
            elif not trials.has_time():
                return
    tool = "compiled" if runner.kind == "compile" else "exported"
    raise Unshrinkable(f"the program's ops do not show the fault when they are {tool} afresh")
