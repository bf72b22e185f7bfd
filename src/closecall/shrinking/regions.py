"""For a fault of a compiler or an exporter: stretches of the program to hand to it again."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from closecall.shadow.call import plan_for
from closecall.shadow.tape import Tape
from closecall.shrinking.guesses import is_at
from closecall.shrinking.program import Program, cone
from closecall.shrinking.snippet import Runner, Snippet, input_name
from closecall.types.finding import Culprit
from closecall.types.precision import is_float

# A fusion or a choice of layout can depend on this many ops before and after the culprit.
_NEIGHBOURS = 6


def regions(tape: Tape, end: int, culprit: Culprit | None, runner: Runner) -> Iterator[Snippet]:
    """The culprit op, its module, their neighbourhood, and at last all that leads to `end`."""
    everything = cone(tape, end, lambda _: False)[0]
    there = [index for index in everything if is_at(tape.steps[index], culprit)]
    op = culprit.op if culprit else None
    spans = [[index] for index in there if plan_for(tape.steps[index].op).label == op][:1]
    if there:
        first, last = everything.index(there[0]), everything.index(there[-1])
        spans += [there, everything[max(first - _NEIGHBOURS, 0) : last + _NEIGHBOURS + 1]]
    # The file may hold another fault than a fresh export of the whole model has.
    spans += [everything] if runner.kind == "compile" else []
    backward = culprit is not None and culprit.phase == "backward"
    for span in dict.fromkeys(map(tuple, spans)):
        if snippet := _snippet(tape, set(span), runner):
            yield from _differentiated(snippet, tape) if backward else [snippet]


def _snippet(tape: Tape, span: set[int], runner: Runner) -> Snippet | None:
    outputs = [value for index in sorted(span) for value in tape.steps[index].outputs[:1]]
    if not outputs:
        return None
    steps, leaves = cone(tape, outputs[-1], lambda value: tape.values[value].step not in span)
    inputs: dict[str, Tensor] = {}
    names = {}
    for leaf in leaves:
        names[leaf] = input_name(tape.values[leaf].name, inputs)
        inputs[names[leaf]] = tape.values[leaf].real.clone()
    program = Program(names, tuple(tape.steps[index] for index in steps), outputs[-1])
    return Snippet(inputs=inputs, programs=(program,), runner=runner)


def _differentiated(snippet: Snippet, tape: Tape) -> Iterator[Snippet]:
    output = tape.values[snippet.programs[0].result].real
    if not is_float(output) or snippet.runner is None:
        return
    name = input_name("cotangent", snippet.inputs)
    draw = torch.randint(
        1, 10, output.shape, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    for leaf, tensor in snippet.inputs.items():
        if is_float(tensor):
            runner = dataclasses.replace(snippet.runner, gradient=(leaf, name))
            yield dataclasses.replace(snippet.with_inputs({name: draw.to(output)}), runner=runner)
