"""Smoothing moves scales between neighbours, which must cancel. A run shows if they do."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from closecall.align.names import Names, names_that_fit, pair_by_name
from closecall.align.weights import Relation, relate
from closecall.backends.quantised.damage import FloatRun, main_output
from closecall.backends.quantised.layers import Checked
from closecall.backends.quantised.model import Call, QuantisedModel
from closecall.backends.quantised.steps import beyond_rounding
from closecall.measure import sizes
from closecall.quantisation.cancelling import opposed
from closecall.quantisation.smoothing import UNIFORM
from closecall.types.finding import Verdict


def unsmoothed_floats(
    model: QuantisedModel, originals: Mapping[str, Tensor], names: Names | None
) -> dict[str, Tensor]:
    """The reference's norms and biases, for those that the scales may have gone into."""
    floats = model.floats()
    fitting = names_that_fit(names, floats) if isinstance(names, Mapping) else names
    pairs = pair_by_name(originals, floats, fitting)
    return {
        own: originals[name].to(floats[own])
        for own, name in pairs.items()
        if floats[own].ndim == 1 and floats[own].shape == originals[name].shape
        if relate(originals[name], floats[own]) is Relation.DIFFERS
    }


def _is_undone(item: Checked, checked: list[Checked]) -> bool:
    """Whether the columns of some weight undo the scales of its rows."""
    assert item.scales is not None
    rows = item.scales.rows.flatten().log()
    return any(opposed(o.scales.columns.flatten().log(), rows) for o in checked if o.scales)


def _has_column_scales(item: Checked) -> bool:
    return bool(item.scales and (item.scales.columns != 1).any())


def uncancelled(model: QuantisedModel, checked: list[Checked], plain: FloatRun) -> Checked | None:
    """The first layer whose scales nothing makes up for. `plain` is a run without any scales.

    The float form runs with the scaled originals and the candidate's own norms. Each layer's output
    is then set right, so that the noise of the estimated scales does not add up.
    """
    remaining = {
        item.layer.name: (item, zip(item.steps, inputs, plain.outputs[name], strict=False))
        for item in checked
        if (inputs := plain.inputs.get(name := item.layer.name))
    }
    # The layers since the last one that was seen to be right, whose outputs are scaled.
    scaled: list[Checked] = []
    faults, tolerances = list[Checked](), [0.0]

    def lacks_a_partner(item: Checked, moved: bool) -> bool:
        """That noise may hide a wrong scale, but it needs two sets of scales to cancel at all."""
        if _has_column_scales(item):
            return not moved
        # The rows of two layers may cancel each other, as those of queries and keys do.
        return moved and len(scaled) == 1 and bool(item.layer.weight) and not item.calibrated

    def visit(call: Call) -> Tensor | None:
        item, calls = remaining.get(call.layer.name, (None, iter(())))
        if item is None or (known := next(calls, None)) is None:
            return None
        (step, input, right), output = known, call.output.float()
        if not step.size or (input.shape, right.shape) != (call.input.shape, output.shape):
            return None
        rows = item.scales.rows.flatten() if item.scales else output.new_ones(1)
        due = right * (rows if output.ndim < 4 else rows[:, None, None])
        # Only the product of a weight's row and column scales could be estimated.
        slope = float((output * due).sum() / due.square().sum())
        gain = slope if (rows != 1).any() else 1.0
        tolerances.append(max(sizes.norm(step.expected) / step.size / 2, UNIFORM))
        moved = bool(beyond_rounding(input, call.input))
        is_right = sizes.norm(output - gain * due) <= tolerances[-1] * sizes.norm(output)
        # That noise averages out over the output, and one wrong factor does not.
        is_right &= abs(slope - gain) <= UNIFORM or not _has_column_scales(item)
        if not is_right or lacks_a_partner(item, moved):
            strays = [earlier for earlier in scaled if moved and not _is_undone(earlier, checked)]
            faults.append(
                strays[0] if strays else item if item.scales or not scaled else scaled[-1]
            )
        elif _has_column_scales(item) or (moved and item.calibrated):
            scaled.clear()
        if (rows != 1).any():
            scaled.append(item)
        return (gain * due).to(call.output.dtype)

    weights = {
        item.layer.weight_name: item.scales.applied(item.original).to(item.original)
        if item.scales
        else item.original
        for item in checked
        if item.layer.weight_name and item.original is not None
    }
    ends = model.run_in_floats(visit, tuple(plain.results), weights)
    if not faults and (main := main_output(plain.results)):
        allowed = 0.0 if len(scaled) == 1 else max(tolerances)
        if beyond_rounding(plain.results[main], ends[main]) > allowed:
            faults += scaled[-1:] or checked[-1:]
    if not faults:
        return None
    cause = "the scales that were moved into its weight and its neighbours do not cancel"
    if faults[0].cause:
        cause = f"{faults[0].cause}; no neighbour makes up for that, as it would after smoothing"
    return dataclasses.replace(faults[0], verdict=Verdict.DIFFERENT, cause=cause, in_weight=True)
