"""Plainer values: ones, then whole numbers, then as few digits as show the same fault."""

from collections.abc import Iterator

import torch
from torch import Tensor

from closecall.shrinking import assertion
from closecall.shrinking.running import Outcome
from closecall.shrinking.sizes import keeps_size
from closecall.shrinking.trials import Trials

# Beyond float32's seven digits, rounding no longer makes a number easier to read.
_MOST_DIGITS = 7


def plainer(outcome: Outcome, trials: Trials) -> Outcome:
    original = outcome
    for name, tensor in original.snippet.inputs.items():
        if not tensor.is_floating_point():
            continue
        for plain in _plain_forms(tensor, free=original.snippet.free):
            if not trials.has_time():
                return outcome
            found = trials.vary(outcome.snippet.with_inputs({name: plain}))
            if found and found.fails and _same_fault(found, original):
                outcome = found
                break
    return outcome


def _same_fault(found: Outcome, original: Outcome) -> bool:
    if original.snippet.free:
        return keeps_size(found, original)
    # Rounding breaks the relations between inputs, and that alone must not fail the assertion.
    scale = assertion.typical(original.expected, original.actual)
    now, before = (o.actual.double() - o.expected.double() for o in (found, original))
    drift = (now - before).abs() / (original.expected.abs() + scale)
    same_holes = now.isfinite().equal(before.isfinite())
    return same_holes and float(drift.nan_to_num(0, 0).max()) <= found.tolerance / 2


def _plain_forms(tensor: Tensor, *, free: bool) -> Iterator[Tensor]:
    if free:
        yield torch.ones_like(tensor)
        yield tensor.round() + 0.0
    scale = 10 ** torch.floor(tensor.double().abs().log10()).nan_to_num(0, 0, 0).clamp(-22, 22)
    for digits in range(1, _MOST_DIGITS):
        whole = (tensor.double() / scale * 10 ** (digits - 1)).round()
        # One exact power of ten, so that the result is the double which the decimal spells.
        power = scale.log10().round() - (digits - 1)
        plain = torch.where(power < 0, whole / 10**-power, whole * 10**power)
        yield torch.empty_like(tensor).copy_(plain + 0.0)
