"""Each quantised layer, checked on its own: its weight against the original, and then its calls."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from closecall.align.weights import Relation, relate
from closecall.backends.quantised.model import Call, Layer
from closecall.backends.quantised.originals import Originals
from closecall.backends.quantised.steps import BEYOND_THE_GRID, Step, check_step
from closecall.measure import sizes
from closecall.quantisation.grid import Quantised, as_matrix
from closecall.quantisation.smoothing import Scales, check_smoothed
from closecall.quantisation.soundness import Soundness, check_weight
from closecall.types.finding import Verdict
from closecall.types.precision import precision_of

# A calibrated weight harms new inputs less than rounding to nearest, but its grid may be a little
# coarser than the best one. Rounding at random makes it 1.4 times.
_NO_BETTER = 1.15
# On inputs like those that it saw, a calibrated method gains in far over a quarter of the layers.
_MOSTLY = 0.75


@dataclass(frozen=True, eq=False)
class Checked:
    layer: Layer
    format: str
    verdict: Verdict = Verdict.ROUNDING
    cause: str | None = None
    # The fault is in the stored weight, not in what the layer does with it.
    in_weight: bool = False
    # What the float form holds in the weight's place, and its name in the reference.
    original: Tensor | None = None
    original_name: str | None = None
    # Set if it is a sound quantisation only of the original times these. `cause` then says what
    # is wrong with it unless a neighbour makes up for them.
    scales: Scales | None = None
    calibrated: bool = False
    # It equals the other side's weight, which is quantised too.
    shared: bool = False
    weight_error: float | None = None
    # The error of the nearest points of its own grid, over that of the best plain grid.
    coarseness: float = 1.0
    steps: tuple[Step, ...] = ()


def check_layer(
    layer: Layer, calls: list[Call], originals: Originals | None, blurs: Mapping[str, Layer]
) -> Checked:
    """Without `originals`, the weight is its own. `blurs` are the other side's quantised layers."""
    grids = {"inputs": layer.inputs, "outputs": layer.outputs}
    activations = [f"{grid.codes.name} {end}" for end, grid in grids.items() if grid]
    if layer.weight is None or layer.weight_name is None:
        return _with_steps(Checked(layer, ", ".join(activations)), calls, None, None, None)
    weight = layer.weight()
    values = weight.values
    # Some libraries dequantise to float32 whatever the model computes in.
    dtypes = (call.input.dtype for call in calls if call.input.is_floating_point())
    dtype = next(dtypes, values.dtype)
    checked = Checked(layer, ", ".join((str(weight.grid), *activations)), original=values.to(dtype))
    if originals is None or (found := originals.of(layer, values)) is None:
        return _with_steps(checked, calls, values, None, None)
    name, original = found
    checked = dataclasses.replace(
        checked, original=original.to(values.device, dtype), original_name=name
    )
    if relate(original, values) is not Relation.DIFFERS:
        return _with_steps(dataclasses.replace(checked, shared=True), calls, values, None, None)
    if name in blurs and (read := blurs[name].weight):
        weight = weight.blurred_by(read())
    if (roundoff := precision_of(dtype).roundoff) > precision_of(values.dtype).roundoff:
        # It may have been quantised from the original's cast to that dtype.
        weight = dataclasses.replace(weight, blur=weight.blur + as_matrix(values).abs() * roundoff)
    sound = check_weight(original, weight)
    cause, target = sound.cause, original
    if (folded := originals.barely_folded(name, original)) is not None:
        checked = dataclasses.replace(checked, original=folded.to(checked.original))
    if sound.verdict is Verdict.DIFFERENT:
        checked, sound, target = _rescaled(checked, sound, original, weight, originals)
    checked = dataclasses.replace(
        checked,
        verdict=sound.verdict,
        cause=cause if checked.scales and sound.verdict.safe else sound.cause,
        in_weight=not sound.verdict.safe,
        calibrated=sound.calibrated and name not in blurs,
        weight_error=sound.error,
        coarseness=sizes.ratio(sound.of_grid, sound.expected),
    )
    return _with_steps(checked, calls, values, target, sound.control)


def _rescaled(
    checked: Checked, sound: Soundness, original: Tensor, weight: Quantised, originals: Originals
) -> tuple[Checked, Soundness, Tensor]:
    """A weight may have been quantised after a BatchNorm, or smoothing scales, went into it."""
    original = original.to(weight.values.device)
    if (folded := originals.folded(original, weight.values)) is not None:
        checked = dataclasses.replace(checked, original=folded.to(checked.original))
        return checked, check_weight(folded, weight), folded
    if smoothed := check_smoothed(original, weight):
        scales, sound = smoothed
        return dataclasses.replace(checked, scales=scales), sound, scales.applied(original)
    return checked, sound, original


def _with_steps(
    checked: Checked,
    calls: list[Call],
    values: Tensor | None,
    original: Tensor | None,
    control: Tensor | None,
) -> Checked:
    steps = tuple(check_step(call, values, original, control) for call in calls)
    checked = dataclasses.replace(checked, steps=steps)
    worst = max(steps, key=lambda step: step.verdict.severity, default=None)
    if worst and worst.verdict.severity > checked.verdict.severity:
        return dataclasses.replace(
            checked, verdict=worst.verdict, cause=worst.cause, in_weight=False
        )
    return checked


def with_odd_ones(checked: list[Checked]) -> list[Checked]:
    """With the faults that show only beside the other weights of the same format."""
    total = Counter(item.format for item in checked)
    # Vectors of ones or zeros lie on any grid.
    matrices = (item for item in checked if item.original is not None and item.original.ndim > 1)
    shared = Counter(item.format for item in matrices if item.shared)
    calibrated = Counter(item.format for item in checked if item.calibrated or item.scales)

    def fault(item: Checked) -> str | None:
        if item.weight_error and 2 * shared[item.format] >= total[item.format]:
            return "its values differ, although the other weights of its format are equal"
        # Where most weights are calibrated, some may suit these inputs badly.
        limit = BEYOND_THE_GRID if 2 * calibrated[item.format] > total[item.format] else _NO_BETTER
        if item.calibrated and any(step.times_nearest - step.luck > limit for step in item.steps):
            return "its values are off their nearest codes, and that makes its output worse"
        return None

    return [
        dataclasses.replace(item, verdict=Verdict.DIFFERENT, cause=cause, in_weight=True)
        if item.verdict.safe and (cause := fault(item))
        else item
        for item in checked
    ]


def unvouched(checked: list[Checked]) -> list[str]:
    """The weights that are off their nearest codes, and gain nothing by it.

    A calibrated weight does less harm than the nearest codes. A stale one does more.
    """
    total, found = Counter(item.format for item in checked), []
    moved = Counter(item.format for item in checked if item.calibrated or item.scales)
    for format in moved:
        own = [
            i for i in checked if i.format == format and i.calibrated and i.steps and not i.scales
        ]
        idle = [i for i in own if any(step.times_nearest >= i.coarseness for step in i.steps)]
        # Where a method has moved most weights, some may suit these inputs badly.
        if 2 * moved[format] <= total[format] or len(idle) > _MOSTLY * moved[format]:
            found += [item.layer.name for item in idle]
    return found
