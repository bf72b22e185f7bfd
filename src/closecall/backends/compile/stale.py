"""Placing a fault that lies in no graph which can be compiled again, such as a stale one."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from torch import nn

from closecall.align.values import ancestors
from closecall.backends.compile.bench import Bench
from closecall.backends.compile.places import bare
from closecall.backends.compile.private import hooks_of
from closecall.backends.symptom import Symptom
from closecall.shadow.escapes import uncompiled
from closecall.types.finding import Culprit
from closecall.types.graph import Node, Origin
from closecall.types.trace import Key, Kind


def ignored_hooks(bench: Bench, modules: Mapping[str, nn.Module]) -> list[str]:
    """The modules without whose hooks the source gives the compiled code's results."""

    def explains(suspects: Sequence[str]) -> bool:
        what = f"the source without the hooks of {bare(suspects[0]) or 'the model'}"
        trace = bench.run(what, _unhooked([modules[name] for name in suspects]))
        return trace is not None and bench.symptom.reproduces(trace)

    hooked = [name for name, module in modules.items() if any(hooks_of(module))]
    for name in hooked:
        if explains([name]):
            return [bare(name)]
    if len(hooked) < 2 or not explains(hooked):
        return []
    for name in list(hooked):
        if explains(others := [other for other in hooked if other != name]):
            hooked = others
    return [bare(name) for name in hooked]


@contextlib.contextmanager
def _unhooked(modules: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hooks in (hooks for module in modules for hooks in hooks_of(module)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        stack.enter_context(uncompiled())
        yield


def between_right_and_wrong(symptom: Symptom) -> Culprit | None:
    """The module that holds every op which leads to all the wrong results and to no right one."""
    source = symptom.source

    def upstream(key: Key) -> set[int]:
        result = source.results.get(key)
        return (
            set()
            if result is None or result.node is None
            else ancestors(source.nodes, [result.node])
        )

    suspects = set.intersection(*(upstream(k) for k in symptom.wrong if k.kind is symptom.kind))
    for key in source.results.keys() - symptom.wrong.keys():
        suspects -= upstream(key)
    nodes = [source.nodes[index] for index in sorted(suspects)]
    if symptom.kind is Kind.GRADIENT:
        nodes = [node for node in nodes if node.place.phase == "backward"]
    nodes = [node for node in nodes if _does_work(node)]
    paths = [bare(node.place.module).split(".") for node in nodes]
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    module = ".".join(level[0] for level in shared)
    lines = {(node.place.function, node.place.source) for node in nodes}
    function, line = lines.pop() if len(lines) == 1 else (None, None)
    if not (module or line):
        return None
    return Culprit(phase=symptom.phase, module=module or None, function=function, source=line)


def _does_work(node: Node) -> bool:
    return not (node.origin.stored or node.origin is Origin.VIEW)
