"""Ops that jump: real and exact arithmetic can fall on different sides of a near-tie."""

from typing import Any

import torch
from torch import Tensor

from closecall.shadow import families, pins, rules
from closecall.shadow.call import Call, widen
from closecall.types.precision import is_float, precision_of
from closecall.types.trace import RunRequest, Watch

# Adding one of these to a float32 leaves no room for a fraction: a way of rounding to integers.
MAGIC_NUMBERS = (2.0**23, 1.5 * 2.0**23)


class Decisions:
    """Evaluates ops in float64 and keeps both runs on one side of every decision."""

    def __init__(self, request: RunRequest) -> None:
        self.taken = False
        self.flips = 0
        self.reads = 0
        self.followed = 0
        self.fragile = False
        # Set once the outputs are made, so that only gradients can still move.
        self.in_final_backward = False
        self._pinned = request.watch is Watch.PINNED
        self._may_follow = request.follow and self._pinned
        self._find_ties = request.fingerprints

    def evaluate(
        self, call: Call, before: Call, wide: Call, returned: Any
    ) -> tuple[Any, list[Tensor | None]]:
        """What the program gets, and the exact value of each output (None where it is the real).

        `before` is the call with its operands as they were, if it decides and writes to one.
        """
        outputs, family = call.outputs(returned), call.plan.family
        if not outputs:
            return self._number(returned, rules.evaluate(wide, call)), []
        on_purpose = _rounds_on_purpose(call, outputs[0])
        if not decides(call, outputs):
            return returned, rules.aligned(call, returned, wide, rules.evaluate(wide, call))
        step = on_purpose or _is_step(call, outputs[0])
        jumps = step or _may_jump(call, outputs)
        self.taken |= jumps or family in families.KINKS or family in families.FREE_SIGNS
        if jumps and self._find_ties and not self.fragile:
            self.fragile = pins.sits_on_a_tie(call, wide)
        follows = self._follows(family)
        bends = pins.Bends(before, wide) if family in families.INNER_JUMPS else None
        crossed = pins.crossed_kinks(before, wide) if family in families.KINKS else None
        follows &= not crossed or all(real.shape == crossed[1].shape for real in outputs)
        if crossed and not follows:
            wide = self._pin_kinks(before, wide, *crossed)
        exacts = rules.aligned(call, returned, wide, rules.evaluate(wide, call))
        if on_purpose and exacts[0] is not None:
            exacts[0] = widen(exacts[0].to(outputs[0].dtype))
        if family in families.FREE_SIGNS:
            self._pin_signs(call, outputs, exacts)
        if crossed and follows:
            self._follow_at(crossed[1], outputs, exacts)
        chose_otherwise = False
        for index, (real, exact) in enumerate(zip(outputs, exacts, strict=True)):
            if exact is None:
                continue
            if not is_float(real):
                if follows and real.shape == exact.shape:
                    self._follow_at(widen(real) != exact, [real], [exact])
                else:
                    flips = _count_unequal(real, exact)
                    self.flips += flips
                    chose_otherwise |= flips > 0
            elif bends:
                exacts[index] = self._pin(bends.jumped(index, real, exact), real, exact)
            elif family in families.SAWTEETH:
                exacts[index] = self._pin(pins.wrapped(wide, widen(real), exact), real, exact)
            elif step and not (index and family in families.HISTOGRAMS):
                exacts[index] = self._pin(widen(real) != exact, real, exact)
        if chose_otherwise and not self._pinned:
            _follow(outputs, exacts)
        return returned, exacts

    def choose(self, real: Tensor, exact: Tensor) -> None:
        """Settle a choice that was not made by evaluating an op, such as a random pick."""
        self.taken = True
        self.flips += int((widen(real) != exact).sum())
        if not self._pinned:
            real.copy_(exact)

    def _number(self, real: Any, exact: Any) -> Any:
        self.taken = True
        if real != exact and real == real:
            if isinstance(real, float | complex):
                self.reads += 1
            else:
                self.flips += 1
        return real if self._pinned else exact

    def _pin(self, flipped: Tensor, real: Tensor, exact: Tensor) -> Tensor:
        flipped = flipped & ~exact.isnan()
        flips = int(flipped.sum())
        self.flips += flips
        return widen(real).where(flipped, exact) if flips and self._pinned else exact

    def _follows(self, family: str) -> bool:
        """After any other flip an exact run is needed anyway, and following would gain nothing."""
        if not self._may_follow or self.flips > self.followed or self.reads:
            return False
        masks = family in families.KINKS or family in families.COMPARISONS
        return family in families.POOLS or (self.in_final_backward and masks)

    def _follow_at(
        self, flipped: Tensor, outputs: list[Tensor], exacts: list[Tensor | None]
    ) -> None:
        flips = int(flipped.count_nonzero())
        self.flips, self.followed = self.flips + flips, self.followed + flips
        for real, exact in zip(outputs, exacts, strict=True):
            if flips and exact is not None:
                torch.where(flipped.to(real.device), exact.to(real), real, out=real)

    def _pin_kinks(self, before: Call, wide: Call, name: str, flipped: Tensor) -> Call:
        pinned = self._pin(flipped, before[name], wide[name])
        if name in wide.plan.written:
            wide[name].copy_(pinned)
            return wide
        return wide.replace(**{name: pinned})

    def _pin_signs(self, call: Call, outputs: list[Tensor], exacts: list[Tensor | None]) -> None:
        if (signs := pins.sign_of_real(call, outputs, exacts)) is None:
            return
        self.flips += int((signs.real < 0).sum())
        if not self._pinned:
            return
        holders = families.FREE_SIGNS[call.plan.family]
        columns, rows = (None if index is None else exacts[index] for index in holders)
        if columns is not None:
            columns.mul_(signs)
        if rows is not None:
            count = min(signs.size(-1), rows.size(-2))
            rows[..., :count, :].mul_(signs.mH[..., :count, :])


def needs_operands_kept(call: Call) -> bool:
    family = call.plan.family
    return bool(call.plan.written) and (family in families.KINKS or family in families.INNER_JUMPS)


def decides(call: Call, outputs: list[Tensor]) -> bool:
    return _rounds_on_purpose(call, outputs[0]) or may_decide(call) or _picks(call, outputs)


def may_decide(call: Call) -> bool:
    """Whether a float result of this op can jump."""
    return call.plan.family in families.JUMPS or call["rounding_mode"] is not None


def _rounds_on_purpose(call: Call, output: Tensor) -> bool:
    """Rounding that is part of the maths: a cast to an 8-bit float, or a magic number."""
    if not output.is_floating_point():
        return False
    if not precision_of(output.dtype).rounds:
        return call.plan.family in ("_to_copy", "copy", "_scaled_mm", "_scaled_mm_v2")
    other = call["other"] if call.plan.family == "add" else None
    magic = isinstance(other, int | float) and other in MAGIC_NUMBERS
    return magic and output.dtype is torch.float32


def _is_step(call: Call, output: Tensor) -> bool:
    if call.plan.family in families.STEPS:
        return not output.is_complex()
    whole_quotient = call.plan.family == "div" and call["rounding_mode"] is not None
    return whole_quotient or _rounds_on_purpose(call, output)


def _picks(call: Call, outputs: list[Tensor]) -> bool:
    """Whether it returns whole numbers, or vectors with a sign of its choice."""
    return call.plan.family in families.FREE_SIGNS or not all(map(is_float, outputs))


def _may_jump(call: Call, outputs: list[Tensor]) -> bool:
    family = call.plan.family
    picks = family not in families.SCRATCH_OUTPUTS and not all(map(is_float, outputs))
    return picks or family in families.SAWTEETH or family in families.INNER_JUMPS


def _count_unequal(real: Tensor, exact: Tensor) -> int:
    if real.shape != exact.shape:
        return max(abs(real.numel() - exact.numel()), 1)
    return int((widen(real) != exact).sum())


def _follow(outputs: list[Tensor], exacts: list[Tensor | None]) -> None:
    """Hand the program the shadow's choices, and the values that go with them."""
    for real, exact in zip(outputs, exacts, strict=True):
        if exact is not None:
            (real if real.shape == exact.shape else real.resize_(exact.shape)).copy_(exact)
