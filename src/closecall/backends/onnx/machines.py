"""The two ways to walk a graph: on ONNX Runtime's kernels alone, or with a float64 shadow."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from closecall.backends.onnx import rules
from closecall.backends.onnx.audit import SOUND_KERNEL, Audit, Auditor, fits, flat, roundings
from closecall.backends.onnx.graph import Step
from closecall.backends.onnx.rules import mapped
from closecall.backends.onnx.walk import Item, plain
from closecall.backends.recorder import Recorder, Value
from closecall.shadow.call import widen
from closecall.types.precision import is_float


class Stepwise:
    """Real values only. If `audits` is given, it gets the worst audit of every node."""

    def __init__(
        self,
        auditor: Auditor,
        repaired: Container[str] = (),
        audits: dict[Step, Audit] | None = None,
    ) -> None:
        self._auditor, self._repaired, self._audits = auditor, repaired, audits

    def stored(self, name: str, tensor: Tensor) -> Value:
        return plain(tensor.detach())

    def apply(self, step: Step, operands: list[Item]) -> list[Item]:
        inputs = _reals(operands)
        reals = self._auditor.kernels.run(step, inputs)
        if self._audits is not None and (audit := self._auditor.audit(step, inputs, reals)):
            self._audits[step] = max(audit, self._audits.get(step, audit))
        if step.key in self._repaired and (exacts := self._auditor.in_float64(step, inputs, reals)):
            reals = [
                exact.to(real.dtype) if isinstance(real, Tensor) else real
                for real, exact in zip(reals, exacts, strict=False)
            ]
        return [mapped(plain, real) for real in reals]

    def stack(self, step: Step, parts: list[Value]) -> Value:
        return plain(torch.stack([part.real for part in parts]))


class Shadowed:
    """Each node runs twice: its kernel on the real values, and its rule on the exact ones."""

    def __init__(self, auditor: Auditor, opsets: dict[str, int], recorder: Recorder) -> None:
        self._auditor, self._opsets, self._recorder = auditor, opsets, recorder

    def stored(self, name: str, tensor: Tensor) -> Value:
        if not is_float(tensor):
            return plain(tensor)
        if tensor.numel() == 1:
            return self._recorder.number(tensor)
        return self._recorder.constant(tensor, name)

    def stack(self, step: Step, parts: list[Value]) -> Value:
        real, exact = (torch.stack(side) for side in zip(*(p[:2] for p in parts), strict=True))
        return self._recorder.step(step.label, step.place, parts, exact, real, moved=True)

    def apply(self, step: Step, operands: list[Item]) -> list[Item]:
        recorder, inputs, parents = self._recorder, _reals(operands), list(flat(operands))
        reals = self._auditor.kernels.run(step, inputs)
        if step.op in rules.SHAPES:
            return [
                self.stored("", real) if real.numel() < 2 else self._filled(real) for real in reals
            ]
        reads_floats = any(is_float(parent.real) for parent in parents)
        if not (reads_floats or any(map(is_float, flat(reals)))):
            return self._record(step, parents, reals, reals)
        # A float attribute is the float32 rounding of the number that the model had.
        numbers = {
            name: recorder.number(torch.tensor(value, dtype=torch.float32, device="cpu"))
            for name, value in step.attributes.items()
            if isinstance(value, float)
        }
        attributes = step.attributes | {name: value.exact.item() for name, value in numbers.items()}
        dtype = next(flat(reals)).dtype
        exacts = rules.evaluate(step, self._opsets, attributes, self._exacts(step, operands), dtype)
        if exacts is None or not self._trusted(step, inputs, reals, exacts):
            return [
                mapped(
                    lambda real: recorder.unshadowed(step.label, step.place, parents, real), result
                )
                for result in reals
            ]
        if step.op in rules.STEPS or (reads_floats and not all(map(is_float, flat(reals)))):
            recorder.decided()
        return self._record(step, [*parents, *numbers.values()], reals, exacts)

    def _filled(self, real: Tensor) -> Value:
        if not is_float(real) or real.equal(real.round()):
            return Value(real, widen(real), None)
        return self._recorder.constant(real)

    def _exacts(self, step: Step, operands: list[Item]) -> list[Any]:
        exact = self._recorder.terms if step.op in rules.SUMS else lambda value: value.exact
        sizing = rules.SIZING_OPERANDS.get(step.op, ())
        return [
            mapped((lambda value: widen(value.real)) if index in sizing else exact, operand)
            for index, operand in enumerate(operands)
        ]

    def _trusted(self, step: Step, inputs: list[Any], reals: list[Any], exacts: list[Any]) -> bool:
        """Where rule and kernel disagree, either may be wrong, and the other side has to tell."""
        if not fits(reals, exacts):
            # Only a count of chosen elements, as NonZero's is, may follow the exact values.
            return step.op == "NonZero"
        if roundings(reals, exacts) <= SOUND_KERNEL:
            return True
        audit = self._auditor.audit(step, inputs, reals)
        return audit is not None and not audit.wrong

    def _record(
        self, step: Step, parents: list[Value], reals: list[Any], exacts: list[Any]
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
