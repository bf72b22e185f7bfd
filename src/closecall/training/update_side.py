"""An optimizer's step as a side: gradients go in, and new weights come out."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from closecall.backends.job import Job
from closecall.backends.torch.side import TorchSide
from closecall.backends.torch.snapshot import Snapshot
from closecall.judge.comparison import Options, judge_pair
from closecall.judge.driver import drive
from closecall.judge.location.culprits import tensor_culprit
from closecall.training.as_trained import AsTrained
from closecall.training.models import Model, TrainState
from closecall.training.optimizers import Optimizer
from closecall.training.shared_state import Tensors
from closecall.types.finding import Culprit, Finding, Verdict
from closecall.types.graph import Origin
from closecall.types.trace import Capability, Key, Kind, RunRequest, Trace, Watch

Translation = Callable[[Mapping[str, Tensor]], Tensors]

_STATE = "<optimizer>"
_THIS_PACKAGE = str(Path(__file__).parent)


@dataclasses.dataclass(frozen=True)
class Start:
    """What an update starts from."""

    model: Model
    weights: TrainState
    optimizer: Optimizer
    state: Snapshot
    # The reference's gradients -> this side's, and this side's weights -> the reference's.
    gradients_of: Translation
    weights_of: Translation
    # Exact values of weights and optimizer state, where they are not the real ones.
    exact: Tensors

    def restore(self) -> None:
        self.state.restore()
        self.weights.restore()

    def step(self, gradients: Tensors, seed: int) -> tuple[TrainState, bytes | None]:
        """The model's state after the real update, and a digest of its ops and scalars."""
        self.weights.restore()
        program = self.optimizer.listed_step(self.gradients_of(gradients), seed, self.restore)
        return self.model.now(), program


class UpdateSide:
    """The judge is not shown the optimizer's state, which two sound optimizers may keep in other
    forms. A fault in it shows in the weights, at this step or the next."""

    capabilities = Capability.TORCH

    def __init__(self, start: Start, gradients: Tensors, seed: int) -> None:
        self.start = start
        start.restore()
        self._state = {_STATE + name: t for name, t in start.optimizer.tensors().items()}
        self._overrides: dict[str | int, Tensor] = {
            name if name in start.model.parameters else _STATE + name: value
            for name, value in start.exact.items()
        }
        self._gradient_names, self._made = list(gradients), list[str]()
        job = Job(args=(list(gradients.values()),), kwargs={}, needs_grad=False, seed=seed)
        roots = start.model.parameters | self._state
        self._side = TorchSide(start.model.role, self._step, job, roots=dict(roots))
        # An optimizer may keep buffers in the `.grad` of its own copies of the weights.
        self._side.clears_gradients = False

    def run(self, request: RunRequest) -> Trace:
        trace = self._run(request)
        trace.results = {k: r for k, r in trace.results.items() if not k.name.startswith(_STATE)}
        weights = {n: t for n, t in trace.state.tensors.items() if n not in self._state}
        trace.state = dataclasses.replace(trace.state, tensors=self.start.weights_of(weights))
        for node in trace.nodes:
            if node.origin.stored and (node.name in self._state or node.name in weights):
                # Their exact values are known, so they are no constants to make allowance for.
                node.origin = Origin.INPUT
        # The next update has other gradients, and is judged at its own step.
        trace.writes_state = False
        # `_step` returns the state itself, which an update is meant to overwrite.
        trace.reused = frozenset()
        return trace

    def exact_after(self) -> tuple[Tensors, Tensors, bool]:
        """The weights and the state after the step, and whether all of it had a shadow."""
        trace = self._run(RunRequest(watch=Watch.EXACT, backward=False, fingerprints=False))
        found = {k.name: r.exact for k, r in trace.results.items() if r.exact is not None}
        weights = {n: t for n, t in found.items() if not n.startswith(_STATE)}
        state = {n.removeprefix(_STATE): t for n, t in found.items() if n not in weights}
        return weights, state, not any(node.origin is Origin.UNSHADOWED for node in trace.nodes)

    def _run(self, request: RunRequest) -> Trace:
        self.start.restore()
        # A perturbation changes the real values, which the exact ones then no longer belong to.
        overrides = (
            {} if request.input_perturbation else {**request.exact_overrides, **self._overrides}
        )
        trace = self._side.run(
            dataclasses.replace(request, output_names=None, exact_overrides=overrides)
        )
        outputs = [result for key, result in trace.results.items() if key.kind is Kind.OUTPUT]
        trace.results = {Key(Kind.OUTPUT, n): r for n, r in zip(self._made, outputs, strict=True)}
        return trace

    def _step(self, gradients: list[Tensor]) -> list[Tensor]:
        start = self.start
        start.optimizer.apply(
            start.gradients_of(dict(zip(self._gradient_names, gradients, strict=True)))
        )
        weights = start.weights_of({n: p.detach() for n, p in start.model.parameters.items()})
        made = weights | {_STATE + name: t for name, t in start.optimizer.tensors().items()}
        self._made = list(made)
        return list(made.values())


def judge_update(
    sides: tuple[UpdateSide, UpdateSide], weights: tuple[Tensors, Tensors], min_effect: float
) -> Finding:
    """`weights` are what the real step gave."""
    options = Options(backward=False, min_effect=min_effect)
    reference, candidate = (
        AsTrained(side, {Key(Kind.OUTPUT, name): real for name, real in own.items()})
        for side, own in zip(sides, weights, strict=True)
    )
    finding = drive(judge_pair((reference, candidate), options))
    for side in sides:
        # A scheduler has moved on to the next step's settings.
        side.start.state.restore()
    finding = _as_update(finding, [side.start.optimizer for side in sides])
    if finding.passed or (reference.repeats and candidate.repeats):
        return finding
    note = "repeated from the same state, an optimizer's step gives other weights"
    advice = "look for a counter or a buffer outside the optimizer"
    return dataclasses.replace(finding, notes=(note, *finding.notes), advice=(advice,))


def _as_update(finding: Finding, optimizers: list[Optimizer]) -> Finding:
    name = next((t.name for t in finding.tensors if t.verdict is finding.verdict), None)
    if name is None:
        return finding
    found = finding.culprit or Culprit()
    culprit = dataclasses.replace(tensor_culprit(name, "update"), op=found.op)
    if found.source and not found.source.startswith(_THIS_PACKAGE):
        culprit = dataclasses.replace(culprit, function=found.function, source=found.source)
    finding = dataclasses.replace(finding, culprit=culprit, prediction=None)
    if finding.verdict is not Verdict.DIFFERENT:
        return finding
    reference, candidate = (optimizer.settings(name) for optimizer in optimizers)
    unlike = [
        f"{key} is {value!r} in the reference and {candidate[key]!r} in the candidate"
        for key, value in reference.items()
        if candidate.get(key, value) != value
    ]
    # A setting says it better than the scalar that it ends up in.
    unlike = unlike or list(filter(None, [finding.cause]))
    kinds = [optimizer.name for optimizer in optimizers]
    if kinds[0] != kinds[1]:
        unlike.insert(0, f"the reference is {kinds[0]} and the candidate {kinds[1]}")
    return dataclasses.replace(
        finding,
        summary="From the same gradients, the two optimizers make different updates.",
        cause="; ".join(unlike) or None,
    )
