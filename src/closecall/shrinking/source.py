"""A snippet as Python. The search runs this very text, so what it tested is what gets written."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from closecall.shadow import private
from closecall.shadow.tape import Ref, TapeStep
from closecall.shrinking.program import Program, Unshrinkable, is_random, reshapes
from closecall.shrinking.snippet import Runner, Snippet
from closecall.types.roles import ROLES
from closecall.types.wording import printable

WIDTH = 100
_GOES_WITHOUT_SAYING = {"layout": torch.strided, "pin_memory": False, "device": torch.device("cpu")}


def definitions(snippet: Snippet) -> str:
    """Defines `reference` and `candidate`."""
    if snippet.runner is None:
        return "\n\n\n".join(
            _function(role, snippet.programs[side], snippet.parameters(side))
            for side, role in enumerate(ROLES)
        )
    return _with_runner(snippet.runner, snippet.programs[0], list(snippet.inputs))


def calls(snippet: Snippet) -> str:
    """Sets `expected` and `actual`."""
    steps = [step for program in snippet.programs for step in program.steps]
    copies = any(program.writes for program in snippet.programs)
    seed = "torch.manual_seed(0)\n" if any(map(is_random, steps)) else ""
    lines = []
    for side, result in enumerate(("expected", "actual")):
        given = [f"{name}.clone()" if copies else name for name in snippet.parameters(side)]
        lines.append(seed + call(f"{result} = {ROLES[side]}", given))
    return "\n".join(lines)


def call(head: str, arguments: Iterable[str], tail: str = "", indent: str = "") -> str:
    listed = list(arguments)
    if len(line := f"{indent}{head}({', '.join(listed)}){tail}") <= WIDTH:
        return line
    # A line may break after any comma that is not inside a string.
    parts = [p for text in listed for p in ([text] if "'" in text else text.split(", "))]
    rows = [f"{indent}   "]
    for part in parts:
        if len(rows[-1]) + len(part) + 2 > WIDTH and rows[-1].strip():
            rows.append(f"{indent}   ")
        rows[-1] += f" {part},"
    return "\n".join([f"{indent}{head}(", *rows, f"{indent}){tail}"])


def literal(value: Any, names: Mapping[int, str] | None = None) -> str:
    if isinstance(value, Ref) and names is not None:
        return names[value.value]
    if isinstance(value, list | tuple):
        return f"[{', '.join(literal(item, names) for item in value)}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return {"inf": "torch.inf", "-inf": "-torch.inf", "nan": "torch.nan"}[str(value)]
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, torch.Generator):
        return "None"
    plain = bool | int | float | str | None | torch.dtype | torch.layout | torch.memory_format
    if isinstance(value, plain):
        return repr(value)
    raise Unshrinkable(f"an op takes a {type(value).__name__}, which a script cannot spell")


def _function(name: str, program: Program, parameters: list[str]) -> str:
    names, lines, module = dict(program.inputs), [call(f"def {name}", parameters, ":")], None
    needed = {program.result, *(value for step in program.steps for value in step.operands())}
    for step in program.steps:
        used = [value for value in step.outputs if value in needed]
        for value in used:
            names[value] = f"t{len(names) - len(program.inputs)}"
        arguments = [literal(argument, names) for argument in step.args] + [
            f"{key}={literal(value, names)}"
            for key, value in step.kwargs.items()
            if _GOES_WITHOUT_SAYING.get(key, ...) != value or (key == "device" and step.operands())
        ]
        target, pick = ", ".join(names[value] for value in used), ""
        if step.slots is not None and used:
            slots = {
                s: names[v] for s, v in zip(step.slots, step.outputs, strict=True) if v in used
            }
            if len(used) == 1:
                pick = f"[{next(iter(slots))}]"
            else:
                target = ", ".join([*(slots.get(s, "_") for s in range(max(slots) + 1)), "*_"])
        if step.place.module and step.place.module != module:
            module = step.place.module
            lines.append(f"    # in {printable(module)}")
        head = f"{target} = {_spelled(step)}" if used else _spelled(step)
        lines.append(call(head, arguments, pick, "    "))
    return "\n".join([*lines, f"    return {names[program.result]}"])


def _spelled(step: TapeStep) -> str:
    if reshapes(step):
        return "aten.reshape"
    schema = private.schema(step.op)
    namespace, name = schema.name.split("::")
    overload = f".{schema.overload_name}" if schema.overload_name else ""
    if any(not part.isidentifier() for part in (namespace, name)):
        raise Unshrinkable(f"the op {schema.name!r} has a name that a script cannot spell")
    return f"{'aten' if namespace == 'aten' else f'torch.ops.{namespace}'}.{name}{overload}"


def _with_runner(runner: Runner, program: Program, names: list[str]) -> str:
    listed = ", ".join(names)
    if runner.kind == "onnx":
        return f"""{_function("reference", program, names)}


class Model(torch.nn.Module):
    def forward(self, {listed}):
        return reference({listed})


def candidate(*inputs):
    exported = torch.onnx.export(Model().eval(), inputs, dynamo=True, verbose=False)
    return exported(*inputs)[0]"""
    options = "".join(f", {key}={literal(value)}" for key, value in runner.options.items())
    if runner.gradient is None:
        function = _function("reference", program, names)
        return f"{function}\n\n\ncandidate = torch.compile(reference{options})"
    leaf, cotangent = runner.gradient
    operands = [name for name in names if name != cotangent]
    given = ", ".join(f"{n}.clone()" if n == leaf and program.writes else n for n in operands)
    return f"""{_function("forward", program, operands)}


def gradient(function, {listed}):
    {leaf} = {leaf}.detach().requires_grad_()
    return torch.autograd.grad(function({given}), {leaf}, {cotangent})[0]


reference = partial(gradient, forward)
candidate = partial(gradient, torch.compile(forward{options}))"""
