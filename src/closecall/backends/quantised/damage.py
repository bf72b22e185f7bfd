"""What quantisation costs the output, what the format should cost, and which layers cause it."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from closecall.backends.quantised.layers import Checked
from closecall.backends.quantised.model import Call, QuantisedModel
from closecall.backends.torch.run import LOSS
from closecall.judge.damage import are_scores
from closecall.measure import sizes
from closecall.types.finding import Table

T = TypeVar("T")
# By layer, in the order of its calls.
Calls = dict[str, list[T]]


class FloatRun(NamedTuple):
    """The float form, with the original weights."""

    results: dict[str, Tensor]
    inputs: Calls[Tensor]
    outputs: Calls[Tensor]
    # How much the main result depends on each element of those outputs.
    gradients: dict[tuple[str, int], Tensor]


def main_output(results: Mapping[str, Tensor]) -> str | None:
    floats = [name for name, result in results.items() if result.is_floating_point()]
    return max(floats, key=lambda name: ("logits" in name, results[name].numel() > 1), default=None)


def run_in_floats(
    model: QuantisedModel, tensors: Mapping[str, Tensor], names: tuple[str, ...]
) -> FloatRun:
    inputs: Calls[Tensor] = {}
    outputs: Calls[Tensor] = {}
    gradients: dict[tuple[str, int], Tensor] = {}

    def visit(call: Call) -> Tensor:
        inputs.setdefault(call.layer.name, []).append(call.input)
        own = outputs.setdefault(call.layer.name, [])
        key, tap = (call.layer.name, len(own)), torch.zeros_like(call.output, requires_grad=True)
        own.append(call.output.detach().to(torch.float32, copy=True))
        tap.register_hook(lambda gradient: gradients.update({key: gradient.float()}))
        return call.output + tap

    results = model.run_in_floats(visit, names, tensors, _random_projection)
    results.pop(LOSS, None)
    return FloatRun(results, inputs, outputs, gradients)


def _random_projection(results: Mapping[str, Tensor]) -> Tensor:
    """Its squared change is, on average, the squared error; for scores, twice the KL divergence."""
    if (name := main_output(results)) is None:
        return torch.zeros((), device="cpu")
    result = results[name].float()
    generator = torch.Generator().manual_seed(0)
    direction = torch.randn(result.shape, generator=generator, device="cpu").to(result.device)
    if are_scores(name, result):
        chances = result.detach().softmax(-1)
        direction *= chances.sqrt()
        direction -= chances * direction.sum(-1, keepdim=True)
    return (sizes.finite(result) * direction).sum()


def run_control(
    model: QuantisedModel,
    tensors: Mapping[str, Tensor],
    names: tuple[str, ...],
    checked: list[Checked],
) -> dict[str, Tensor]:
    """The float form, with the error of the best plain grid added to each layer's output."""
    pending = {item.layer.name: (item, iter(item.steps)) for item in checked}

    def visit(call: Call) -> Tensor | None:
        item, steps = pending.get(call.layer.name, (None, iter(())))
        step = next(steps, None)
        if item is None or step is None or step.expected.shape != call.output.shape:
            return None
        return (call.output + _unscaled(step.expected, item)).to(call.output.dtype)

    return model.run_in_floats(visit, names, tensors)


def _unscaled(error: Tensor, item: Checked) -> Tensor:
    """A smoothed layer's error, in the units of the original layer's output."""
    if item.scales is None:
        return error
    rows = item.scales.rows.flatten()
    return error / (rows if error.ndim < 4 else rows[:, None, None])


def ranked_layers(checked: list[Checked], run: FloatRun) -> Table:
    """To first order. Without gradients, every layer's relative error counts alike."""
    called, harm = [item for item in checked if item.format and any(s.size for s in item.steps)], []
    for item in called:
        pairs = (
            (run.gradients.get((item.layer.name, n)), step) for n, step in enumerate(item.steps)
        )
        harm.append(
            sum(
                sizes.norm(gradient * _unscaled(step.error, item)) ** 2
                for gradient, step in pairs
                if gradient is not None and gradient.shape == step.error.shape
            )
        )
    errors = [layer_errors(item) for item in called]
    if not 0 < sum(harm) < math.inf:
        harm = [error**2 for error, _ in errors]
    rows = [
        (item.layer.name or "the model", sizes.ratio(own, sum(harm)), *error, item.format)
        for item, own, error in zip(called, harm, errors, strict=True)
    ]
    rows.sort(key=lambda row: -row[1])
    columns = ("layer", "share", "error", "expected", "format")
    return Table(title="Layers, by their share of the damage", columns=columns, rows=tuple(rows))


def layer_errors(item: Checked) -> tuple[float, float]:
    """Measured and expected, relative to the layer's output."""
    size = math.hypot(*(step.size for step in item.steps))
    measured = math.hypot(*(sizes.norm(step.error) for step in item.steps))
    expected = math.hypot(*(sizes.norm(step.expected) for step in item.steps))
    return sizes.ratio(measured, size), sizes.ratio(expected, size)
