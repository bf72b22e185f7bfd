"""Judging one step's forward and backward pass."""

import dataclasses
from typing import Any

from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.judge.accuracy import IMPRECISE
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.driver import drive
from closecall.judge.location.culprits import tensor_culprit
from closecall.measure import sizes
from closecall.training.models import Model, Pass, TrainState
from closecall.training.screen import Pairs, largest_gap, within_roundings
from closecall.types.finding import Culprit, Finding, Phase, Verdict
from closecall.types.roles import ROLES
from closecall.types.trace import Capability, Key, Kind, RunRequest, Trace
from closecall.types.wording import size

_PHASES: dict[Kind, Phase] = {
    Kind.OUTPUT: "forward",
    Kind.AFTER: "forward",
    Kind.GRADIENT: "backward",
}


@dataclasses.dataclass(frozen=True)
class Step:
    batch: Any
    seed: int


class PassSide:
    """A run's pass over one batch, from the state that the run was in."""

    capabilities = Capability.TORCH

    def __init__(self, model: Model, start: TrainState, step: Step, earlier: Step | None) -> None:
        self._model, self._start, self._earlier = model, start, earlier
        start.restore()
        job = Job(args=(step.batch,), kwargs={}, loss=lambda loss: loss, seed=step.seed)
        self._side = TorchSide(model.role, model.loss_of, job, roots=model.holdings.roots)

    def run(self, request: RunRequest) -> Trace:
        if self._earlier:
            self._model.run_pass(self._start, self._earlier.batch, self._earlier.seed)
        self._start.restore()
        self._start.snapshot.clear_gradients()
        trace = self._side.run(request)
        del trace.results[Key(Kind.OUTPUT, "output")]
        # What a call leaves for the next one is judged at the next step.
        trace.remembers = False
        return trace


def judge_pass(
    models: tuple[Model, Model],
    passes: tuple[Pass, Pass],
    pairs: Pairs,
    step: Step,
    earlier: Step | None,
    options: Options,
) -> Finding:
    def judge(earlier: Step | None) -> Finding:
        reference, candidate = (
            PassSide(model, done.before, step, earlier)
            for model, done in zip(models, passes, strict=True)
        )
        return drive(judge_pair((reference, candidate), options))

    finding = judge(None)
    if not finding.passed and finding.verdict is not Verdict.INCONCLUSIVE:
        return finding
    # The judge saw repeats of the pass. They vouch for it only if they gave what it gave.
    for model, done in zip(models, passes, strict=True):
        if unrepeated := _unrepeated(model, done, step):
            located = judge(earlier) if earlier else finding
            if located.verdict.safe:
                return unrepeated
            return dataclasses.replace(
                unrepeated, culprit=located.culprit or unrepeated.culprit, tensors=located.tensors
            )
    return _untrained(finding, pairs) or finding


def _unrepeated(model: Model, done: Pass, step: Step) -> Finding | None:
    again = model.run_pass(done.before, step.batch, step.seed).trace.results
    moved = {
        key: result.real
        for key, result in done.trace.results.items()
        if key in again and not within_roundings(again[key].real, result.real)
    }
    # A racing sum moves the result at every repeat; a leftover of the last step only at the first.
    third = model.run_pass(done.before, step.batch, step.seed).trace.results if moved else {}
    for key, first in moved.items():
        gap = largest_gap(again[key].real, first)
        if key in third and gap > IMPRECISE * largest_gap(again[key].real, third[key].real):
            phase = _PHASES[key.kind]
            share = size(sizes.ratio(gap, sizes.peak(again[key].real)))
            return Finding(
                verdict=Verdict.DIFFERENT,
                summary="A side's result depends on the calls before it.",
                culprit=Culprit(phase="forward")
                if key.kind is Kind.OUTPUT
                else tensor_culprit(key.name, phase),
                cause=f"repeated from the same weights, batch and seed, the {model.role}'s "
                f"{phase} pass moves by {share}",
                advice=("look for a static buffer, a global cache or unwritten memory",),
            )
    return None


def _untrained(finding: Finding, pairs: Pairs) -> Finding | None:
    """One call passes over a parameter that one side has frozen. Training cannot."""
    compared = {tensor.name for tensor in finding.tensors if tensor.kind == Kind.GRADIENT}
    for key, pair in pairs.items():
        trained = [bool(gradient.any()) for gradient in pair]
        if key.kind is Kind.GRADIENT and key.name not in compared and trained[0] != trained[1]:
            return Finding(
                verdict=Verdict.DIFFERENT,
                summary="The two sides train different parameters.",
                culprit=tensor_culprit(key.name, "backward"),
                cause=f"it is frozen in the {ROLES[trained[0]]} only",
                advice=("give it the same requires_grad on both sides",),
            )
    return None


def mostly_noise(finding: Finding) -> list[Key]:
    """Gradients that are zero in theory, as that of a bias before a batch norm is."""
    return [
        Key(Kind.GRADIENT, tensor.name)
        for tensor in finding.tensors
        if tensor.kind == Kind.GRADIENT and (tensor.reference_error or 0.0) > sizes.FAR_OFF
    ]
