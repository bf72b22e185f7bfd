"""The backward pass of a torch side."""

import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from closecall.shadow import private


class Graph(NamedTuple):
    leaves: list[Tensor]
    # Part of it was built before the call, so it is the caller's and must not be freed.
    borrowed: bool


def survey(outputs: Iterable[Tensor], first_own_node: int) -> Graph:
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
    return Graph(list(leaves.values()), borrowed)


def cotangents(outputs: Mapping[str, Tensor], seed: int) -> list[Tensor]:
    """Random, because a plain sum hides every fault that only moves gradient between elements."""
    made = []
    for name, output in outputs.items():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        # Drawn in one dtype for every side; the shadow sees through the cast to the output's.
        dtype = torch.complex64 if output.is_complex() else torch.float32
        draw = torch.randn(output.shape, dtype=dtype, generator=generator, device="cpu")
        made.append(draw if output.numel() != 1 else draw.sign().abs() * 0.75)
    return made
