"""A few steps from a tape, and the ways to run and to rewrite them."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import families, rules
from closecall.shadow.call import Call, plan_for, tensors_in, wide_dtype, widen
from closecall.shadow.draws import draws
from closecall.shadow.tape import Ref, Tape, TapeStep
from closecall.types.precision import is_float

_VIEWS_THAT_MAY_IDLE = frozenset({"alias", "detach", "lift_fresh", "view", "expand", "slice"})
_COPIES_THAT_MAY_IDLE = frozenset({"_to_copy", "clone", "_unsafe_view", "lift_fresh_copy"})


class Unshrinkable(Exception):
    """No script can be made. The message says why."""


@dataclass(frozen=True)
class Program:
    # Value -> the name of the input that it is.
    inputs: Mapping[int, str]
    steps: tuple[TapeStep, ...]
    result: int

    @property
    def writes(self) -> bool:
        calls = (Call(step.op, step.args, dict(step.kwargs)) for step in self.steps)
        # Batch norm writes its statistics only in training.
        return any(call.plan.written and call["training"] is not False for call in calls)

    def start(self, tensors: Mapping[str, Tensor]) -> dict[int, Tensor]:
        return {value: tensors[name].clone() for value, name in self.inputs.items()}


def cone(tape: Tape, end: int, stops: Callable[[int], bool]) -> tuple[list[int], list[int]]:
    """The steps that compute a value from those at which it `stops`, and the latter."""
    steps: set[int] = set()
    leaves: dict[int, None] = {}
    pending = [end]
    while pending:
        value = pending.pop()
        index = tape.values[value].step
        if index is None or stops(value):
            leaves[value] = None
            continue
        while index is not None and index not in steps:
            steps.add(index)
            pending += tape.steps[index].operands()
            index = tape.steps[index].after
    made = {output for index in steps for output in tape.steps[index].outputs}
    return sorted(steps), sorted(leaves.keys() - made)


def mapped(step: TapeStep, change: Callable[[Any], Any]) -> TapeStep:
    """With every argument changed, those inside lists too."""

    def visit(value: Any) -> Any:
        return [visit(item) for item in value] if isinstance(value, list | tuple) else change(value)

    kwargs = {name: visit(value) for name, value in step.kwargs.items()}
    return dataclasses.replace(step, args=tuple(visit(step.args)), kwargs=kwargs)


def widened(step: TapeStep) -> TapeStep:
    def change(value: Any) -> Any:
        is_real = isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex)
        return wide_dtype(value) if is_real else value

    return mapped(step, change)


def bound(step: TapeStep, values: Mapping[int, Tensor]) -> Call:
    filled = mapped(step, lambda item: values[item.value] if isinstance(item, Ref) else item)
    op = torch.ops.aten.reshape.default if reshapes(step) else step.op
    return Call(op, filled.args, dict(filled.kwargs))


def reshapes(step: TapeStep) -> bool:
    """These run as `reshape`, which does not mind the strides that a cut or a resize leaves."""
    return step.op in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def is_random(step: TapeStep) -> bool:
    return draws(Call(step.op, step.args, dict(step.kwargs)))


def advance(step: TapeStep, values: dict[int, Tensor]) -> None:
    call = bound(step, values)
    returned = call.run()
    results = (
        list(tensors_in(returned)) if step.slots is None else [returned[s] for s in step.slots]
    )
    if call.plan.family in families.ALLOCATES:
        # Or a read of memory that no op wrote could be right by luck.
        for result in filter(is_float, results):
            result.fill_(torch.nan)
    values.update(zip(step.outputs, results, strict=True))


def replay(
    tape: Tape,
    steps: Iterable[int],
    start: Mapping[int, Tensor],
    *,
    wide: bool,
    patch: tuple[int, Tensor] | None = None,
) -> dict[int, Tensor]:
    """Every value as it was when it was made. `patch` overrides one of them."""
    live = {v: t.clone() if tape.values[v].overwritten else t for v, t in start.items()}
    seen = dict(start)
    for step in (tape.steps[index] for index in steps):
        try:
            advance(widened(step) if wide else step, live)
        except RuntimeError:
            if not wide:
                raise
            _advance_by_rule(tape, step, live)
        if patch and patch[0] in step.outputs:
            live[patch[0]] = torch.empty_like(live[patch[0]]).copy_(patch[1])
        for value in step.outputs:
            seen[value] = live[value].clone() if tape.values[value].overwritten else live[value]
    return seen


def _advance_by_rule(tape: Tape, step: TapeStep, values: dict[int, Tensor]) -> None:
    """For a kernel with no float64 form. Where no rule stands in, its rounding must do."""
    narrow = {v: values[v].to(tape.values[v].real.dtype) for v in step.operands()}
    call, wide = bound(step, narrow), bound(widened(step), values)
    returned = call.run()
    reals = tensors_in(returned)
    exacts: list[Tensor | None] = [None] * len(reals)
    with contextlib.suppress(RuntimeError):
        exacts = rules.aligned(call, returned, wide, rules.evaluate(wide, call))
    for value, real, exact in zip(step.outputs, reals, exacts, strict=False):
        values[value] = widen(real) if exact is None else widen(real).copy_(exact)


def tidied(program: Program, tensors: Mapping[str, Tensor]) -> Program:
    """Without the views, copies and casts that change nothing."""
    idle = _VIEWS_THAT_MAY_IDLE | (frozenset() if program.writes else _COPIES_THAT_MAY_IDLE)
    values, same, kept = program.start(tensors), dict[int, int](), []
    for step in program.steps:
        step = mapped(step, lambda r: Ref(same.get(r.value, r.value)) if isinstance(r, Ref) else r)
        advance(step, values)
        if plan_for(step.op).family in idle and _form(values[step.operands()[0]]) == _form(
            values[step.outputs[0]]
        ):
            same[step.outputs[0]] = step.operands()[0]
        else:
            kept.append(step)
    return Program(program.inputs, tuple(kept), same.get(program.result, program.result))


def _form(tensor: Tensor) -> object:
    strides = [stride for stride, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
    return tensor.shape, strides, tensor.dtype, tensor.device


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory."""
    if tensor.is_contiguous():
        return list(range(tensor.ndim))
    return sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    return tensor.permute(memory_order(tensor)).is_contiguous()
