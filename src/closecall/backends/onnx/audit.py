"""One node alone: ONNX Runtime's kernel against the float64 rule, on the same real operands."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.backends.onnx import rules
from closecall.backends.onnx.graph import Model, Step
from closecall.backends.onnx.rules import mapped
from closecall.backends.onnx.sessions import Kernels, Operand
from closecall.shadow.call import widen
from closecall.types.precision import is_float, precision_of

# ONNX Runtime's polynomial kernels and blocked sums stay under this many roundings.
SOUND_KERNEL = 16
# Up to this many eighths from 1/8 to 1 add up without rounding in float32.
_PROBE_TERMS = 2**21
# A later operand with no more elements is a setting, such as a bound, an exponent or scales.
_SETTING_SIZE = 8


class Audit(NamedTuple):
    # In roundings of the operands and the result, so a sum that merely cancels scores about 1.
    error: float = 0.0
    # They also disagree on operands that leave next to nothing to round.
    wrong: bool = False


class Auditor:
    def __init__(self, model: Model) -> None:
        self._opsets = model.opsets
        self.kernels = Kernels(model)

    def in_float64(
        self,
        step: Step,
        operands: Sequence[Operand],
        reals: list[Any],
        change: Callable[[Tensor], Tensor] = widen,
    ) -> list[Any] | None:
        sizing = rules.SIZING_OPERANDS.get(step.op, ())
        wide = [mapped(widen if i in sizing else change, x) for i, x in enumerate(operands)]
        dtype = next(flat(reals)).dtype
        return rules.evaluate(step, self._opsets, step.attributes, wide, dtype)

    def audit(self, step: Step, operands: Sequence[Operand], reals: list[Any]) -> Audit | None:
        """None where the op has no float64 form."""
        error = self._error(step, operands, reals)
        if error is None or error <= SOUND_KERNEL:
            return None if error is None else Audit(error)
        easy = [
            mapped(_eighths, x) if index == 0 or _numel(x) > _SETTING_SIZE else x
            for index, x in enumerate(operands)
        ]
        again = self._error(step, easy, self.kernels.run(step, easy))
        return Audit(error, again is None or again > SOUND_KERNEL)

    def _error(self, step: Step, operands: Sequence[Operand], reals: list[Any]) -> float | None:
        generator = torch.Generator().manual_seed(0)

        def rounded_again(x: Tensor) -> Tensor:
            if not is_float(x) or step.op in rules.STEPS:
                return widen(x)
            signs = (
                torch.randint(2, x.shape, generator=generator, dtype=torch.int8, device="cpu") * 2
                - 1
            )
            return widen(x) * (1 + signs.double() * precision_of(x.dtype).roundoff)

        if (exacts := self.in_float64(step, operands, reals)) is None:
            return None
        if (error := roundings(reals, exacts)) <= SOUND_KERNEL or not fits(reals, exacts):
            return error
        moved = self.in_float64(step, operands, reals, rounded_again)
        return roundings(reals, exacts, moved if moved and fits(reals, moved) else None)


def flat(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if item is not None:
            yield from item if isinstance(item, list) else (item,)


def fits(reals: list[Any], exacts: list[Any]) -> bool:
    """Whether these can be the float64 twins of those."""
    wanted = [(x.shape, is_float(x), is_float(x)) for x in flat(reals)]
    return wanted == [(x.shape, is_float(x), x.dtype is torch.float64) for x in flat(exacts)]


def roundings(reals: list[Any], exacts: list[Any], moved: list[Any] | None = None) -> float:
    """The worst result's error, over its own rounding plus what its operands' roundings move."""
    if not fits(reals, exacts):
        return math.inf
    worst = 0.0
    for real, exact, other in zip(flat(reals), flat(exacts), flat(moved or exacts), strict=True):
        if error := distance(real, exact):
            noise = magnitude(exact) * precision_of(real.dtype).roundoff
            if other is not exact and is_float(real):
                noise += magnitude(other - exact)
            worst = max(worst, error / noise if noise else math.inf)
    return worst


def distance(first: Tensor, second: Tensor) -> float:
    """A norm; infinite if only one of them has some NaN or infinity."""
    first, second = first.double(), second.double()
    if math.isfinite(size := float((first - second).norm())):
        return size
    alike = (first == second) | (first.isnan() & second.isnan())
    return float((first - second).nan_to_num(math.inf, math.inf).masked_fill(alike, 0).norm())


def magnitude(values: Tensor) -> float:
    return float(values.double().nan_to_num(0.0, 0.0, 0.0).norm())


def _numel(operand: Operand) -> int:
    return sum(tensor.numel() for tensor in flat([operand]))


def _eighths(x: Tensor) -> Tensor:
    """Signs are kept, so that variances stay positive."""
    if not is_float(x):
        return x
    generator = torch.Generator().manual_seed(x.numel())
    kept = torch.rand(x.shape, generator=generator, device="cpu") * x.numel() <= _PROBE_TERMS
    values = torch.randint(1, 9, x.shape, generator=generator, device="cpu") / 8 * kept
    return values.to(x.dtype).copysign(x)
