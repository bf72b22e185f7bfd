"""The verdict on a quantised model, from its weights, its steps and the rest of its code."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from torch import Tensor

from closecall.backends.quantised import damage
from closecall.backends.quantised.hand_made import open_hand_made
from closecall.backends.quantised.layers import Checked, check_layer, with_odd_ones
from closecall.backends.quantised.model import Call, Layer, QuantisedModel, outputs_of
from closecall.backends.quantised.moved_scales import uncancelled, unsmoothed_floats
from closecall.backends.quantised.originals import Originals
from closecall.backends.quantised.wording import concluded
from closecall.backends.registry import open_side
from closecall.backends.trial import Trial
from closecall.judge.damage import measure_damage
from closecall.quantisation.codes import Codes
from closecall.types.coverage import Coverage, Gap
from closecall.types.finding import Finding, Verdict
from closecall.types.roles import CANDIDATE, REFERENCE, ROLES
from closecall.types.trace import RunRequest

Models = tuple[QuantisedModel | None, QuantisedModel | None]


@dataclasses.dataclass(frozen=True)
class _Run:
    """One side as the user gave it."""

    results: dict[str, Tensor]
    # Its state; quantised weights are dequantised when they are read.
    tensors: Mapping[str, Tensor]
    layers: list[Layer]
    calls: damage.Calls[Call]


class _Dequantised(Mapping[str, Tensor]):
    def __init__(self, model: QuantisedModel) -> None:
        self._floats = model.floats()
        self._weights = {
            layer.weight_name: layer.weight for layer in model.layers if layer.weight_name
        }

    def __getitem__(self, name: str) -> Tensor:
        read = self._weights.get(name)
        return read().values if read else self._floats[name]

    def __iter__(self) -> Iterator[str]:
        return iter((*self._weights, *self._floats))

    def __len__(self) -> int:
        return len(self._weights) + len(self._floats)


def judge_quantised(trial: Trial, models: Models, declared: Codes | None) -> Finding:
    asked = trial.options.backward or (trial.options.backward is None and trial.job.gradient_wanted)
    trial = dataclasses.replace(
        trial,
        job=dataclasses.replace(trial.job, needs_grad=False),
        options=dataclasses.replace(trial.options, backward=False),
    )
    reference = _run(trial, REFERENCE, models[REFERENCE], None)
    if declared and models[CANDIDATE] is None:
        given, names = trial.given[CANDIDATE], trial.options.names
        made = open_hand_made(
            ROLES[CANDIDATE], given, trial.job, declared, reference.tensors, names
        )
        if made is None:
            what = f"no layer of the candidate holds a {declared.name} form of a reference weight"
            advice = "quantise the weights in modules, under the reference's names or with names="
            return judge_unread(trial, Gap(what, advice))
        models = models[REFERENCE], made
    runs = reference, _run(trial, CANDIDATE, models[CANDIDATE], tuple(reference.results))
    gaps = [gap for model in models if model for gap in model.gaps]
    if asked:
        what = "a gradient was asked for, but a quantised layer's backward pass is not checked"
        gaps.append(Gap(what, "pass backward=False"))
    return _judge(trial, models, runs).covering(Coverage(gaps=tuple(gaps)))


def _run(
    trial: Trial, side: int, model: QuantisedModel | None, names: tuple[str, ...] | None
) -> _Run:
    if model is None:
        with open_side(ROLES[side], trial.given[side], trial.job) as opened:
            trace = opened.run(RunRequest(backward=False, output_names=names))
        return _Run(outputs_of(trace), trace.state.tensors, [], {})
    calls: damage.Calls[Call] = {}
    layers = {layer.name: layer for layer in model.layers}

    def keep(call: Call) -> None:
        layers.setdefault(call.layer.name, call.layer)
        # A later op may write to the output.
        kept = dataclasses.replace(call, output=call.output.detach().clone())
        calls.setdefault(call.layer.name, []).append(kept)

    results = model.run(keep, names)
    # In the order of the run, so that the first fault is the one that is named.
    ordered = [layers[name] for name in {**calls, **layers}]
    return _Run(results, _Dequantised(model), ordered, calls)


def _judge(trial: Trial, models: Models, runs: tuple[_Run, _Run]) -> Finding:
    # The side whose quantisation is in question. A quantised reference stands for its own weights.
    side = CANDIDATE if models[CANDIDATE] else REFERENCE
    model, run, other = models[side], runs[side], runs[1 - side]
    assert model is not None
    names = trial.options.names if side == CANDIDATE else None
    originals = Originals(trial.given[1 - side], other.tensors, run.layers, names, model.keeps_norm)
    blurs = {layer.weight_name: layer for layer in other.layers if layer.weight_name}
    checked = [
        check_layer(layer, run.calls.get(layer.name, []), originals, blurs) for layer in run.layers
    ]
    baseline = [
        check_layer(layer, other.calls.get(layer.name, []), None, {}) for layer in other.layers
    ]
    tensors = _weights(checked)
    if smoothed := any(item.scales for item in checked):
        tensors |= unsmoothed_floats(model, other.tensors, names)
    with contextlib.ExitStack() as stack:
        in_floats = trial.with_side(side, stack.enter_context(model.float_form(tensors)))
        if other_model := models[1 - side]:
            in_floats = in_floats.with_side(
                1 - side, stack.enter_context(other_model.float_form(_weights(baseline)))
            )
        code = in_floats.diagnosed(in_floats.judge_as_given())
    outputs = tuple(other.results)
    float_run = damage.run_in_floats(model, tensors, outputs)
    if smoothed and (fault := uncancelled(model, checked, float_run)):
        checked = [fault if item.layer is fault.layer else item for item in checked]
    measured, name = None, damage.main_output(other.results)
    if name and name in run.results:
        control = damage.run_control(model, tensors, outputs, checked)[name]
        measured = measure_damage(name, other.results[name], run.results[name], control)
    table = damage.ranked_layers(checked, float_run)
    results = runs[REFERENCE].results, runs[CANDIDATE].results
    return concluded(code, with_odd_ones(checked), baseline, measured, table, results, side)


def _weights(checked: list[Checked]) -> dict[str, Tensor]:
    named = ((item.layer.weight_name, item.original) for item in checked)
    return {name: original for name, original in named if name and original is not None}


def judge_unread(trial: Trial, gap: Gap) -> Finding:
    """Quantisation that cannot be taken out may explain any difference."""
    finding = trial.judge_as_given()
    if finding.passed:
        return finding
    unread = Finding(
        verdict=Verdict.ROUNDING, summary="", worst=finding.worst, tensors=finding.tensors
    )
    return unread.covering(Coverage(gaps=(gap,)))
