"""An ONNX node as the kernel audit sees it: ONNX Runtime's kernel beside the float64 rule."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.backends.onnx import quantised, rules
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.reference import mapped
from closecall.backends.onnx.sessions import Kernels, Operand
from closecall.shadow.audit import Change, KernelCheck, audit_kernel
from closecall.shadow.call import widen
from closecall.types.precision import is_float

# Up to this many eighths from 1/8 to 1 add up without rounding in float32.
_EXACT_TERMS = 2**21
# A later operand with no more elements is a setting, such as a bound, an exponent or scales.
_SETTING_SIZE = 8


@dataclass(frozen=True)
class NodeKernel:
    kernels: Kernels
    step: Step
    operands: Sequence[Operand]
    # What the kernel gave: a tensor or a sequence for each output.
    reals: list[Any]

    @classmethod
    def ran(cls, kernels: Kernels, step: Step, operands: Sequence[Operand]) -> "NodeKernel":
        return cls(kernels, step, operands, kernels.run(step, operands))

    def audit(self) -> KernelCheck:
        """The worst of its outputs."""
        if (exacts := self.exact_results()) is not None and not fits(self.reals, exacts):
            return KernelCheck(math.inf, persists=True, wrong=True)
        checks = audit_kernel(self, self.run())
        return max(checks, key=lambda check: (check.wrong, check.persists, check.error))

    def exact_results(self, widened: Change = widen) -> list[Any] | None:
        step = self.step
        sizing = rules.SIZING_OPERANDS.get(step.op, ())
        # A jump would pass for the op's sensitivity to rounding.
        widened = widen if step.op in rules.STEPS else widened
        wide = [mapped(widen if i in sizing else widened, x) for i, x in enumerate(self.operands)]
        return rules.evaluate(step, step.attributes, wide, next(flat(self.reals)).dtype)

    def run(self) -> list[Tensor]:
        return list(flat(self.reals))

    def in_float64(self, widened: Change) -> list[Tensor | None]:
        exacts, reals = self.exact_results(widened), self.run()
        if exacts is None or not fits(self.reals, exacts):
            return [None] * len(reals)
        if self.step.op in quantised.ROUND_TO_LEVELS:
            return list(map(quantised.without_flips, reals, flat(exacts)))
        return list(flat(exacts))

    def simplified(self) -> Iterator["NodeKernel"]:
        easy = [
            mapped(_eighths, x) if index == 0 or _numel(x) > _SETTING_SIZE else x
            for index, x in enumerate(self.operands)
        ]
        yield dataclasses.replace(self, operands=easy, reals=self.kernels.run(self.step, easy))


def flat(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if item is not None:
            yield from item if isinstance(item, list) else (item,)


def fits(reals: list[Any], exacts: list[Any]) -> bool:
    """Whether `exacts` have the shapes of `reals`, with float64 in place of every float."""
    wanted = [(x.shape, is_float(x), is_float(x)) for x in flat(reals)]
    return wanted == [(x.shape, is_float(x), x.dtype is torch.float64) for x in flat(exacts)]


def _numel(operand: Operand) -> int:
    return sum(tensor.numel() for tensor in flat([operand]))


def _eighths(x: Tensor) -> Tensor:
    """Signs are kept, so that variances stay positive."""
    if not is_float(x):
        return x
    generator = torch.Generator().manual_seed(x.numel())
    kept = torch.rand(x.shape, generator=generator, device="cpu") * x.numel() <= _EXACT_TERMS
    values = torch.randint(1, 9, x.shape, generator=generator, device="cpu") / 8 * kept
    return values.to(x.dtype).copysign(x)
