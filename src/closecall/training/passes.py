"""Handing one step's forward and backward pass to the judge."""

import dataclasses
import functools

from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.driver import drive
from closecall.measure import sizes
from closecall.training.as_trained import AsTrained
from closecall.training.batches import StepInput
from closecall.training.models import Model, Pass
from closecall.types.finding import Finding, Verdict
from closecall.types.trace import Capability, Key, Kind, Result, RunRequest, Trace


class PassSide:
    """A run's pass over one step's batches, from the state that the run was in."""

    capabilities = Capability.TORCH

    def __init__(
        self, model: Model, done: Pass, step: StepInput, earlier: StepInput | None
    ) -> None:
        """With `earlier`, each run follows a pass over that input, as it did in training."""
        self._model, self._done, self._earlier = model, done, earlier
        done.before.restore()
        job = Job(args=(step.batch,), kwargs={}, loss=lambda loss: loss, seed=step.seed)
        function = functools.partial(model.loss_of, scale=done.scale)
        self._side = TorchSide(model.role, function, job, roots=model.holdings.roots)

    def run(self, request: RunRequest) -> Trace:
        start, scale = self._done.before, self._done.scale
        if self._earlier:
            self._model.run_pass(start, self._earlier, scale)
        start.restore()
        start.snapshot.clear_gradients()
        trace = self._side.run(request)
        del trace.results[Key(Kind.OUTPUT, "output")]
        for key, result in trace.results.items():
            if key.kind is Kind.GRADIENT and scale != 1:
                exact = None if result.exact is None else result.exact / scale
                trace.results[key] = Result(result.real / scale, exact, result.node)
        # What a call leaves for the next one is judged at the next step.
        trace.remembers = trace.writes_state = False
        return trace


def judge_pass(
    models: tuple[Model, Model],
    passes: tuple[Pass, Pass],
    step: StepInput,
    earlier: StepInput | None,
    options: Options,
) -> Finding:
    def judge(earlier: StepInput | None, scaled: bool = True) -> tuple[Finding, bool]:
        """The finding, and whether both sides repeated what they gave in training."""
        reference, candidate = (
            AsTrained(
                PassSide(model, done if scaled else done._replace(scale=1.0), step, earlier),
                {key: result.real for key, result in done.trace.results.items() if scaled},
            )
            for model, done in zip(models, passes, strict=True)
        )
        finding = drive(judge_pair((reference, candidate), options))
        return finding, reference.repeats and candidate.repeats

    finding, repeats = judge(None)
    if finding.passed:
        return finding
    if not repeats:
        # The step before may have left something outside the modules. Only after it does that show.
        located = judge(earlier)[0] if earlier else finding
        finding = finding if located.passed else located
        note = "repeated from the same weights, batch and seed, a side gives other results"
        advice = "look for a static buffer, a global cache or unwritten memory"
        return dataclasses.replace(finding, notes=(note, *finding.notes), advice=(advice,))
    if finding.verdict is Verdict.DIFFERENT and passes[0].scale != passes[1].scale:
        # Under two loss scales no backward value has a match, so the place is found without them.
        located = judge(None, scaled=False)[0]
        return located if located.verdict is Verdict.DIFFERENT else finding
    return finding


def mostly_noise(finding: Finding) -> list[Key]:
    """Gradients that are zero in theory, as that of a bias before a batch norm is."""
    return [
        Key(Kind.GRADIENT, tensor.name)
        for tensor in finding.tensors
        if tensor.kind == Kind.GRADIENT and (tensor.reference_error or 0.0) > sizes.FAR_OFF
    ]
