"""The backward pass of a torch side."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from closecall.backends.job import Job
from closecall.backends.torch.hand_written import watch_backward
from closecall.backends.torch.perturbations import jittered_cotangent
from closecall.backends.torch.run import Run
from closecall.shadow import private, pytrees
from closecall.types.trace import Key, Kind, Trace

# Not 1, which would hide a backward that ignores the size or sign of the gradient it is given.
_SCALAR_COTANGENT = -0.75


class _Graph(NamedTuple):
    leaves: list[Tensor]
    # Part of it was built before the call, so it is the caller's and must not be freed.
    borrowed: bool
    # The nodes of `torch.autograd.Function`s.
    hand_written: list[object]


def _survey(outputs: Iterable[Tensor], first_own_node: int) -> _Graph:
    leaves: dict[int, Tensor] = {}
    pending: list[torch.autograd.graph.Node | None] = []
    seen, borrowed = set(), False
    for output in outputs:
        if output.grad_fn is None:
            leaves[id(output)] = output
        else:
            pending.append(output.grad_fn)
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves[id(leaf)] = leaf
        else:
            borrowed |= private.sequence_number(node) < first_own_node
        pending += [parent for parent, _ in node.next_functions]
    hand_written: list[object] = [node for node in seen if isinstance(node, BackwardCFunction)]
    return _Graph(list(leaves.values()), borrowed, hand_written)


def differentiate(
    run: Run,
    trace: Trace,
    roots: Mapping[str, Tensor],
    known: Mapping[str, Tensor],
    job: Job,
    first_own_node: int,
) -> None:
    """Adds a gradient to `trace` for every leaf, `known` by name or found in the graph."""
    graph = _survey(roots.values(), first_own_node)
    leaves = {name: t for name, t in known.items() if t.requires_grad and t.is_leaf}
    named = set(map(id, leaves.values()))
    others = [leaf for leaf in graph.leaves if id(leaf) not in named]
    unnamed = {f"<{run.role} leaf {index}>": leaf for index, leaf in enumerate(others)}
    values = {name: pytrees.dense(leaf.detach()) for name, leaf in unnamed.items()}
    trace.state = dataclasses.replace(
        trace.state,
        tensors={**trace.state.tensors, **values},
        parameters=trace.state.parameters | unnamed.keys(),
    )
    cotangents = [
        torch.ones(root.shape, device="cpu") if job.loss else _cotangent(name, root, job.seed)
        for name, root in roots.items()
    ]
    cotangents = [jittered_cotangent(c, run.input_perturbation) for c in cotangents]
    trace.cotangents = run.constant_nodes(cotangents)
    if run.observer:
        run.observer.decisions.in_final_backward = True
    with contextlib.ExitStack() as restore:
        for function in graph.hand_written:
            if run.observer:
                restore.callback(watch_backward(run.observer, function).remove)
        for leaf in others:
            restore.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
        with run.user_code("raised in backward (backward=False skips it)"):
            # Every side gets the same float32 values; the shadow sees through this cast.
            cotangents = [
                c.to(t.device, t.dtype) for c, t in zip(cotangents, roots.values(), strict=True)
            ]
            torch.autograd.backward(list(roots.values()), cotangents, retain_graph=graph.borrowed)
        for name, leaf in (leaves | unnamed).items():
            trace.results[Key(Kind.GRADIENT, name)] = run.gradient(leaf)
    trace.backward = True


def take_left_gradients(run: Run, trace: Trace, known: Mapping[str, Tensor]) -> None:
    """For a call that runs its own backward pass, as a training step does."""
    leaves = {name: t for name, t in known.items() if t.requires_grad and t.is_leaf}
    if any(t.grad is not None and pytrees.dense(t.grad).any() for t in leaves.values()):
        trace.results |= {Key(Kind.GRADIENT, n): run.gradient(t) for n, t in leaves.items()}
        trace.backward = True


def _cotangent(name: str, output: Tensor, seed: int) -> Tensor:
    """Random, because a plain sum hides every fault that only moves gradient between elements."""
    if output.numel() == 1:
        return torch.full(output.shape, _SCALAR_COTANGENT, dtype=torch.float32, device="cpu")
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    shape = (*output.shape, 2) if output.is_complex() else output.shape
    # Every build and processor draws the same integers; `randn` depends on the instruction set.
    draw = torch.randint(
        -(2**23), 2**23, shape, generator=generator, dtype=torch.int32, device="cpu"
    )
    values = draw.float().mul_(2.0**-22)
    return torch.view_as_complex(values) if output.is_complex() else values
