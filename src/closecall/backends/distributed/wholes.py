"""In a rank: making its outputs whole, before `select`, `loss` and the cotangents meet them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from closecall.shadow import pytrees
from closecall.shadow.collectives import private
from closecall.shadow.private import unwatched
from closecall.types.errors import Error

Shapes = list[tuple[int, ...]]


def made_whole(returned: Any, combine: str, group: dist.ProcessGroup) -> Any:
    """`group` is closecall's own, so that a collective that a rank skipped cannot meet these."""
    found = {n: t for n, t in pytrees.leaves(returned, "output") if isinstance(t, Tensor)}
    wholes = {id(tensor): _plain(tensor) for tensor in found.values()}
    if combine != "replicated":
        parts = {name: wholes[id(t)] for name, t in found.items() if not _spans_all_ranks(t)}
        shapes = _shapes(parts, combine, group)
        for name, part in parts.items():
            join: Callable[..., Tensor] = _Join.apply
            wholes[id(found[name])] = join(part, shapes[name], combine, group)
    unchanged = all(wholes[id(tensor)] is tensor for tensor in found.values())
    return returned if unchanged else pytrees.rebuilt(returned, wholes)


def _plain(tensor: Any) -> Tensor:
    tensor = tensor.full_tensor() if private.is_dtensor(tensor) else tensor
    plain: Tensor = tensor.clone() if private.is_pending(tensor) else tensor
    return plain


def _spans_all_ranks(tensor: Any) -> bool:
    return private.is_dtensor(tensor) and tensor.device_mesh.size() == dist.get_world_size()


def _shapes(parts: dict[str, Tensor], combine: str, group: dist.ProcessGroup) -> dict[str, Shapes]:
    own = {name: (tuple(part.shape), part.dtype) for name, part in parts.items()}
    ranks: list[Any] = [None] * group.size()
    with unwatched():
        dist.all_gather_object(ranks, own, group=group)

    def outline(rank: int, name: str) -> object:
        shape, dtype = ranks[rank].get(name, ((), None))
        return dtype, len(shape), shape[combine == "cat" :]

    def described(rank: int, name: str) -> str:
        shape, dtype = ranks[rank].get(name, (None, None))
        return f"{dtype} of shape {list(shape)} on rank {rank}" if dtype else f"not on rank {rank}"

    for rank, told in enumerate(ranks):
        for name in (*ranks[0], *told):
            if outline(rank, name) != outline(0, name):
                raise Error(
                    f'combine="{combine}" cannot join {name}: it is {described(0, name)}, but '
                    f"{described(rank, name)}. Return like tensors from every rank, or a DTensor."
                )
    return {name: [told[name][0] for told in ranks] for name in own}


class _Join(torch.autograd.Function):
    """Backward gives each rank the gradient that a loss of its own would give it in training.

    Under "cat" and "mean" that loss is a mean over the rank's share of the batch, so its gradient
    is as many times too large as there are ranks, until they average it.
    """

    @staticmethod
    def forward(
        ctx: Any, own: Tensor, shapes: Shapes, combine: str, group: dist.ProcessGroup
    ) -> Tensor:
        here, count = group.rank(), group.size()
        own = own.clone(memory_format=torch.contiguous_format)
        ctx.rows, ctx.count = None, count
        if combine != "cat" or not own.ndim:
            dist.all_reduce(own, group=group)
            return own if combine == "sum" else own / count
        parts = [own if rank == here else own.new_empty(shapes[rank]) for rank in range(count)]
        for rank, part in enumerate(parts):
            dist.broadcast(part, rank, group=group)
        start = sum(shape[0] for shape in shapes[:here])
        ctx.rows = slice(start, start + len(own))
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient if ctx.rows is None else gradient[ctx.rows] * ctx.count, None, None, None
