"""Going through a graph node by node. Branches, loops and sequences are taken apart here."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from closecall.backends.onnx.graph import Body, Step
from closecall.backends.recorder import Value

Item = Value | list[Value] | None


class Machine(Protocol):
    def stored(self, name: str, tensor: Tensor) -> Value: ...

    def apply(self, step: Step, operands: list[Item]) -> list[Item]:
        """A result for each output that the node names."""

    def stack(self, step: Step, parts: list[Value]) -> Value: ...


def plain(tensor: Tensor) -> Value:
    return Value(tensor, tensor, None)


def walk(
    machine: Machine, body: Body, inputs: Sequence[Item], outer: Mapping[str, Item] | None = None
) -> list[Any]:
    own: dict[str, Item] = {"": None, **dict(zip(body.inputs, inputs, strict=True))}
    scope = ChainMap(own, dict(outer or {}))
    last_use = {name: step for step in body.steps for name in step.inputs}

    def read(name: str) -> Item:
        # Widened at each use: all weights at once would take three times the model's memory.
        return machine.stored(name, body.stored[name]) if name in body.stored else scope[name]

    for step in body.steps:
        results = _results(machine, step, list(map(read, step.inputs)))
        own.update(zip(filter(None, step.proto.output), results, strict=True))
        for name in step.inputs:
            if name and last_use[name] is step and name not in body.outputs:
                own.pop(name, None)
    return list(map(read, body.outputs))


def _results(machine: Machine, step: Step, operands: list[Any]) -> list[Any]:
    outer = dict(zip(step.inputs, operands, strict=True))
    call: list[Any] = [step.op, *operands[: len(step.proto.input)]]
    match call:
        case "Identity", value:
            return [value]
        case "If", condition:
            branch = step.attributes["then_branch" if condition.real.item() else "else_branch"]
            return walk(machine, branch, [], outer)
        case "Loop", count, condition, *carried:
            return _loop(machine, step, count, condition, carried, outer)
        case "SequenceEmpty" | "SequenceConstruct", *items:
            return [items]
        case "SequenceLength", items:
            return [plain(torch.tensor(len(items), device="cpu"))]
        case "SequenceAt", items, position:
            return [items[int(position.real)]]
        case "SequenceInsert", items, item, *position:
            index = int(position[0].real) if position and position[0] else len(items)
            return [[*items[:index], item, *items[index:]]]
    return machine.apply(step, operands)


def _loop(
    machine: Machine,
    step: Step,
    count: Value | None,
    condition: Value | None,
    carried: list[Item],
    outer: Mapping[str, Item],
) -> list[Item]:
    going, rounds = condition or plain(torch.tensor(True, device="cpu")), list[list[Value]]()
    while (count is None or len(rounds) < count.real.item()) and going.real.item():
        inputs = [plain(torch.tensor(len(rounds), device="cpu")), going, *carried]
        going, *results = walk(machine, step.attributes["body"], inputs, outer)
        carried = results[: len(carried)]
        rounds.append(results[len(carried) :])
    return [*carried, *(machine.stack(step, list(parts)) for parts in zip(*rounds, strict=True))]
