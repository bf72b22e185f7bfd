"""Ops that jump: real and exact arithmetic can fall on different sides of a near-tie."""

from typing import Any

import torch
from torch import Tensor

from closecall.model.dtypes import roundoff
from closecall.model.trace import RunRequest, Watch
from closecall.shadow import families, rules
from closecall.shadow.call import Call, is_float, tensors_in, widen
from closecall.shadow.noise import NUDGE, moved_by_value

# Adding one of these to a float32 leaves no room for a fraction: a way of rounding to integers.
_MAGIC_NUMBERS = (2.0**23, 1.5 * 2.0**23)
# Less than the nudge that is meant to settle the ties that this finds.
_TIE_WIDTH = NUDGE / 100


class Decisions:
    """Evaluates ops in float64 and keeps both runs on one side of every decision."""

    def __init__(self, request: RunRequest) -> None:
        self.taken = False
        self.flips = 0
        self.reads = 0
        self.fragile = False
        self._pinned = request.watch is Watch.PINNED
        self._find_ties = request.fingerprints

    def evaluate(self, call: Call, wide: Call, returned: Any) -> tuple[Any, list[Tensor | None]]:
        """What the program gets, and the exact value of each output (None where it is the real)."""
        outputs = call.outputs(returned)
        if not outputs:
            return self._number(returned, rules.evaluate(wide, call)), []
        step = _is_step(call, outputs[0])
        jumps = step or _may_jump(call, outputs)
        self.taken |= jumps or call.plan.family in families.KINKS
        if jumps and self._find_ties and not self.fragile:
            self.fragile = _sits_on_a_tie(call, wide)
        result = rules.evaluate(self._pin_kinks(call, wide), call)
        exacts = _aligned(returned, result, call, wide)
        if _rounds_on_purpose(call, outputs[0]) and exacts[0] is not None:
            exacts[0] = widen(exacts[0].to(outputs[0].dtype))
        chose_otherwise = False
        for index, (real, exact) in enumerate(zip(outputs, exacts, strict=True)):
            if exact is None:
                continue
            if not is_float(real):
                flips = _count_unequal(real, exact)
                self.flips += flips
                chose_otherwise |= flips > 0
            elif step or call.plan.family in families.SAWTEETH:
                exacts[index] = self._pin_jumps(call, wide, widen(real), exact)
        if chose_otherwise and not self._pinned:
            _follow(outputs, exacts)
        return returned, exacts

    def _number(self, real: Any, exact: Any) -> Any:
        self.taken = True
        if real != exact and real == real:
            if isinstance(real, float | complex):
                self.reads += 1
            else:
                self.flips += 1
        return real if self._pinned else exact

    def _pin_kinks(self, call: Call, wide: Call) -> Call:
        name, limits = families.KINKS.get(call.plan.family, ("", ()))
        if not limits or name in call.plan.written or not is_float(call[name]):
            return wide
        real, exact = widen(call[name]), wide[name]
        flipped = torch.zeros_like(exact, dtype=torch.bool)
        for limit in limits:
            if isinstance(limit, str):
                limit = -call[limit[1:]] if limit.startswith("-") else call[limit]
            flipped |= (real - limit).sign() != (exact - limit).sign()
        flips = int(flipped.sum())
        self.flips += flips
        return (
            wide.replace(**{name: real.where(flipped, exact)}) if flips and self._pinned else wide
        )

    def _pin_jumps(self, call: Call, wide: Call, real: Tensor, exact: Tensor) -> Tensor:
        if call.plan.family in families.SAWTEETH:
            period = families.SAWTEETH[call.plan.family]
            flipped = (real - exact).abs() > abs(wide[period] if period else 1) / 2
        else:
            flipped = real != exact
        flipped &= ~exact.isnan()
        self.flips += int(flipped.sum())
        return real.where(flipped, exact) if self._pinned else exact


def _rounds_on_purpose(call: Call, output: Tensor) -> bool:
    """Rounding that is part of the maths: a cast to an 8-bit float, or a magic number."""
    if not output.is_floating_point():
        return False
    if not roundoff(output.dtype):
        return call.plan.family in ("_to_copy", "copy")
    other = call["other"] if call.plan.family == "add" else None
    magic = isinstance(other, int | float) and other in _MAGIC_NUMBERS
    return magic and output.dtype is torch.float32


def _is_step(call: Call, output: Tensor) -> bool:
    if call.plan.family in families.STEPS:
        return not output.is_complex()
    whole_quotient = call.plan.family == "div" and call["rounding_mode"] is not None
    return whole_quotient or _rounds_on_purpose(call, output)


def _may_jump(call: Call, outputs: list[Tensor]) -> bool:
    picks = call.plan.family not in families.SCRATCH_OUTPUTS and not all(map(is_float, outputs))
    return picks or call.plan.family in families.SAWTEETH


def _sits_on_a_tie(call: Call, wide: Call) -> bool:
    """Whether moving the values that float64 had to round makes the result jump."""

    def result(direction: int) -> list[Tensor]:
        def move(operand: Tensor) -> Tensor:
            if operand.dtype is not torch.float64:
                return operand.clone()
            moved = moved_by_value(operand, direction * _TIE_WIDTH)
            return operand.where(operand == operand.float(), moved)

        return [widen(t) for t in tensors_in(rules.evaluate(wide.map(move), call))]

    return any(
        up.shape != down.shape or not torch.allclose(up, down, rtol=1e-7, equal_nan=True)
        for up, down in zip(result(1), result(-1), strict=True)
    )


def _aligned(returned: Any, result: Any, call: Call, wide: Call) -> list[Tensor | None]:
    """The float64 results in the order of `Call.outputs`."""

    def beside(real: Any, exact: Any) -> list[Tensor | None]:
        if isinstance(real, list | tuple):
            return [t for pair in zip(real, exact, strict=True) for t in beside(*pair)]
        return [exact] if isinstance(real, Tensor) else []

    listed = list(tensors_in(returned))
    return beside(returned, result) + [
        exact
        for real, exact in zip(call.written(), wide.written(), strict=True)
        if not any(real is tensor for tensor in listed)
    ]


def _count_unequal(real: Tensor, exact: Tensor) -> int:
    if real.shape != exact.shape:
        return max(abs(real.numel() - exact.numel()), 1)
    return int((widen(real) != exact).sum())


def _follow(outputs: list[Tensor], exacts: list[Tensor | None]) -> None:
    """Hand the program the shadow's choices, and the values that go with them."""
    for real, exact in zip(outputs, exacts, strict=True):
        if exact is not None:
            (real if real.shape == exact.shape else real.resize_(exact.shape)).copy_(exact)
