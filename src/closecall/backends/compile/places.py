"""Where in dynamo's graphs a compiler's fault lies."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from closecall.align.names import unwrapped
from closecall.backends.compile.bench import Bench
from closecall.backends.compile.graphs import FxOp, Graph, Plan, Recompiler
from closecall.measure.fingerprints import hash_values
from closecall.shadow.places import TORCH_FOLDER
from closecall.types.bits import same_bits
from closecall.types.finding import Culprit, Phase
from closecall.types.stack_traces import user_frames
from closecall.types.trace import Watch
from closecall.types.wording import NAMES_SHOWN


def narrow(steps: Sequence[FxOp], shows: Callable[[Sequence[FxOp]], bool]) -> Sequence[FxOp]:
    """A stretch that shows the fault when nothing else is compiled, and not with an end cut off.

    Cutting a graph can undo the fusion or the layout that a fault needs, so a cut is kept only
    where the side's results are still wrong. Halves go first because short stretches compile fast.
    """
    test = functools.cache(lambda start, stop: shows(steps[start:stop]))
    start, stop = 0, len(steps)
    while stop - start > 1:
        middle = (start + stop) // 2
        if test(start, middle):
            stop = middle
        elif test(middle, stop):
            start = middle
        else:
            stop = _nearest(middle, stop, functools.partial(test, start))
            start = _nearest(middle, start, functools.partial(lambda b, a: test(a, b), stop))
            break
    return steps[start:stop]


def _nearest(without: int, within: int, shows: Callable[[int], bool]) -> int:
    """The end nearest to `without` that still shows. Faults are short, so it looks close by."""
    direction, stride = (1 if within > without else -1), 1
    while (gap := abs(within - without)) > 1:
        end = without + direction * min(stride, gap // 2)
        if shows(end):
            within = end
        else:
            without, stride = end, stride * 2
    return within


def first_unknown_value(bench: Bench, recompiler: Recompiler) -> FxOp | None:
    """For a fault in tracing: run op by op, the first value that the source never computes."""
    symptom = bench.symptom
    source = bench.side.run(dataclasses.replace(symptom.request, watch=Watch.PINNED))
    known = {node.bits for node in source.nodes}
    unknown: list[FxOp] = []

    def on_value(graph: Graph, node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor) and value.numel() and hash_values(value) not in known:
            unknown.append(FxOp(graph, (node,)))

    traced = bench.run("the traced graph op by op", recompiler.following(Plan(on_value=on_value)))
    # Where observing changes the source's bits, every value would look unknown.
    steady = all(
        key in source.results and same_bits(source.results[key].real, result.real)
        for key, result in symptom.plain.results.items()
    )
    return unknown[0] if traced and steady and unknown else None


def modules_of(step: FxOp) -> list[int]:
    """The ids of the modules that the step ran in, from the outside in."""
    keys = [key.partition("@")[0] for key in step.nodes[0].meta.get("nn_module_stack") or ()]
    return [id(step.graph.owner), *(int(key) for key in keys if key.isdigit())]


def bare(module: str | None) -> str:
    return unwrapped(f"{module}.x").rpartition(".")[0] if module else ""


def op_name(step: FxOp) -> str:
    target = step.nodes[0].target
    name = str(getattr(target, "__name__", target))
    return name.removesuffix(".default").strip("_")


def culprit_of(steps: Sequence[FxOp], names: Mapping[int, str], phase: Phase) -> Culprit:
    """What the steps have in common. Ops are named only where a few are enough for the fault."""
    paths = [[names[key] for key in modules_of(step) if key in names] for step in steps]
    shared = [name for name in paths[0] if all(name in path for path in paths)]
    lines = [_user_lines(step) for step in steps]
    functions = [{(file, function) for file, _, function in stack} for stack in lines]
    common = [line for line in lines[0] if all(line[::2] in found for found in functions)]
    file, number, function = common[-1] if common else (None, None, None)
    return Culprit(
        phase=phase,
        module=(shared[-1] if shared else None) or None,
        op=" + ".join(map(op_name, steps)) if len(steps) <= NAMES_SHOWN else None,
        function=function,
        source=file and f"{file}:{number}",
    )


def _user_lines(step: FxOp) -> list[tuple[str, str, str]]:
    return user_frames(
        step.nodes[0].meta.get("stack_trace"), lambda file: file.startswith(TORCH_FOLDER)
    )
