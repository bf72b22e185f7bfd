"""A hand-written backward that ignores its incoming gradient may run no op that could be blamed."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from closecall.shadow import private
from closecall.shadow.observer import Observer
from closecall.shadow.places import FILES_RUN
from closecall.types.graph import IGNORES_GRADIENT, Node, Origin


def watch_backward(observer: Observer, function: Any) -> Any:
    """`function` is the autograd node of a `torch.autograd.Function`. Returns the hook's handle."""
    return function.register_hook(functools.partial(_mark, observer, function))


def _mark(
    observer: Observer,
    function: Any,
    returned: Sequence[Tensor | None],
    incoming: Sequence[Tensor | None],
) -> None:
    """Such a gradient gets a node in the backward pass, with the incoming ones as operands."""
    memory = observer.memory
    with private.unwatched():
        place, forward_index = observer.places.here(len(memory.nodes))
        given, made = (
            {memory.node_of(t, place): t for t in group if t is not None and private.has_storage(t)}
            for group in (incoming, returned)
        )
        if all(bool((gradient == 1).all()) for gradient in given.values()):
            # A fused loss may rightly skip the product then.
            return
        for index, gradient in made.items():
            node = memory.nodes[index]
            if not node.live or _descends(memory.nodes, index, set(given)):
                continue
            if node.place.phase != "backward" or not node.place.source:
                code = function._forward_cls.backward.__code__
                FILES_RUN.add(code.co_filename)
                last_line = max(line or 0 for *_, line in code.co_lines())
                source = f"{code.co_filename}:{last_line}"
                where, kernel = place._replace(function=code.co_qualname, source=source), None
            else:
                where, kernel = node.place, node.kernel
            details = {"forward_index": forward_index, "kernel": kernel}
            memory.written(
                gradient, IGNORES_GRADIENT, Origin.COMPUTED, where, (index, *given), **details
            )


def _descends(nodes: list[Node], index: int, sources: set[int]) -> bool:
    seen, pending, first = {index}, [index], min(sources)
    while pending:
        if (current := pending.pop()) in sources:
            return True
        later = {parent for parent in nodes[current].parents if parent >= first} - seen
        seen |= later
        pending += later
    return False
