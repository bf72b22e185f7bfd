"""The two ways to walk a graph: on ONNX Runtime's kernels alone, or with a float64 shadow."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.backends.onnx import quantised, rules
from closecall.backends.onnx.audit import NodeKernel, fits, flat
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.reference import mapped
from closecall.backends.onnx.sessions import Kernels
from closecall.backends.onnx.walk import Item, plain
from closecall.backends.recorder import Recorder, Value
from closecall.shadow.audit import KernelCheck, is_only_rounded
from closecall.shadow.call import widen
from closecall.types.precision import is_float


class Stepwise:
    """Real values only. If `checks` is given, it gets the worst audit of every node."""

    def __init__(
        self,
        kernels: Kernels,
        in_float64: Container[str] = (),
        checks: dict[Step, KernelCheck] | None = None,
    ) -> None:
        self._kernels, self._in_float64, self._checks = kernels, in_float64, checks

    def stored(self, name: str, tensor: Tensor) -> Value:
        return plain(tensor.detach())

    def apply(self, step: Step, operands: list[Item]) -> list[Item]:
        kernel = NodeKernel.ran(self._kernels, step, _reals(operands))
        reals = kernel.reals
        if self._checks is not None:
            self._checks[step] = max(kernel.audit(), self._checks.get(step, KernelCheck()))
        if step.key in self._in_float64 and (exacts := kernel.exact_results()):
            reals = [
                exact.to(real.dtype) if isinstance(real, Tensor) else real
                for real, exact in zip(reals, exacts, strict=False)
            ]
        return [mapped(plain, real) for real in reals]

    def stack(self, step: Step, parts: list[Value]) -> Value:
        return plain(torch.stack([part.real for part in parts]))


class Shadowed:
    """Each node runs twice: its kernel on the real values, and its rule on the exact ones."""

    def __init__(self, kernels: Kernels, recorder: Recorder, state: Container[str]) -> None:
        """`state` names the stored tensors that are paired with the other side's."""
        self._kernels, self._recorder, self._state = kernels, recorder, state

    def stored(self, name: str, tensor: Tensor) -> Value:
        if name in self._state or (is_float(tensor) and tensor.numel() != 1):
            return self._recorder.constant(tensor, name)
        return self._recorder.number(tensor) if is_float(tensor) else plain(tensor)

    def stack(self, step: Step, parts: list[Value]) -> Value:
        real, exact = (torch.stack(side) for side in zip(*(p[:2] for p in parts), strict=True))
        return self._recorder.step(step.label, step.place, parts, exact, real, moved=True)

    def apply(self, step: Step, operands: list[Item]) -> list[Item]:
        kernel = NodeKernel.ran(self._kernels, step, _reals(operands))
        recorder, parents, reals = self._recorder, list(flat(operands)), kernel.reals
        if step.op in rules.SHAPES:
            return [
                self.stored("", real) if real.numel() < 2 else self._filled(real) for real in reals
            ]
        reads_floats = any(is_float(parent.real) for parent in parents)
        if not (reads_floats or any(map(is_float, flat(reals))) or step.op in quantised.RULES):
            return self._record(step, parents, reals, reals)
        # A float attribute is the float32 rounding of the number that the model had.
        numbers = {
            name: recorder.number(torch.tensor(value, dtype=torch.float32, device="cpu"))
            for name, value in step.attributes.items()
            if isinstance(value, float)
        }
        attributes = step.attributes | {name: value.exact.item() for name, value in numbers.items()}
        dtype = next(flat(reals)).dtype
        exacts = rules.evaluate(step, attributes, self._exacts(step, operands), dtype)
        if exacts is None or not self._trusted(kernel, exacts):
            return [
                mapped(
                    lambda real: recorder.unshadowed(step.label, step.place, parents, real), result
                )
                for result in reals
            ]
        picks = reads_floats and not all(map(is_float, flat(reals)))
        if picks or step.op in rules.STEPS or step.op in quantised.ROUND_INSIDE:
            recorder.decided()
        check = kernel.audit() if recorder.audits_next_step else KernelCheck()
        parents += numbers.values()
        return self._record(
            step, parents, reals, exacts, kernel_error=check.error, kernel_wrong=check.wrong
        )

    def _filled(self, real: Tensor) -> Value:
        if not is_float(real) or real.equal(real.round()):
            return Value(real, widen(real), None)
        return self._recorder.constant(real)

    def _exacts(self, step: Step, operands: list[Item]) -> list[Any]:
        exact = self._recorder.terms if step.op in rules.SUMS else lambda value: value.exact
        sizing = rules.SIZING_OPERANDS.get(step.op, ())
        # The nearest neighbour jumps with the last place of a scale, and must jump as it did.
        is_smooth = step.attributes.get("mode", "nearest") != "nearest"
        size = rules.meant_ratios if is_smooth else widen
        return [
            mapped((lambda value: size(value.real)) if index in sizing else exact, operand)
            for index, operand in enumerate(operands)
        ]

    def _trusted(self, kernel: NodeKernel, exacts: list[Any]) -> bool:
        """Where rule and kernel disagree, either may be wrong, and the other side has to tell."""
        if not fits(kernel.reals, exacts):
            # Only a count of chosen elements, as NonZero's is, may follow the exact values.
            return kernel.step.op == "NonZero"
        op, pairs = kernel.step.op, zip(flat(kernel.reals), flat(exacts), strict=True)
        if op in quantised.WHOLE_NUMBERS or all(is_only_rounded(*pair) for pair in pairs):
            return True
        check = kernel.audit()
        return not (check.wrong if op in rules.INTERPOLATE else check.persists)

    def _record(
        self, step: Step, parents: list[Value], reals: list[Any], exacts: list[Any], **details: Any
    ) -> list[Item]:
        settings = tuple(_settings(step))

        def record(index: int, real: Any, exact: Any) -> Any:
            if isinstance(real, list):
                return [record(index, *pair) for pair in zip(real, exact, strict=True)]
            if not is_float(real):
                # The real values take the shadow's side of every near-tie, as the program does.
                real = exact = exact.to(real.dtype)
                if all(parent.node is None for parent in parents):
                    return plain(real)
            cast = (
                step.op.startswith("Cast")
                and is_float(real)
                and real.dtype == parents[0].real.dtype
            )
            moved = step.op in rules.MOVES or cast
            return self._recorder.step(
                *(step.label, step.place, parents, exact, real),
                moved=moved,
                settings=settings,
                output=index,
                **details,
            )

        return [record(i, *pair) for i, pair in enumerate(zip(reals, exacts, strict=True))]


def _reals(operands: list[Item]) -> list[Any]:
    return [mapped(lambda value: value.real, operand) for operand in operands]


def _settings(step: Step) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = []
    for name, value in step.attributes.items():
        if isinstance(value, float):
            found.append((name, float(str(np.float32(value)))))
        elif isinstance(value, int | str | list):
            found.append((name, tuple(value) if isinstance(value, list) else value))
    return found
