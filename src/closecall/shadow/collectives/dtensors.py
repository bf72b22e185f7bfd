"""Taking DTensors apart. Nothing here communicates, so ranks need not do it in step."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from closecall.shadow.collectives.private import is_dtensor, local
from closecall.types.errors import Error
from closecall.types.pieces import Piece
from closecall.types.trace import Key, Result, Trace


def with_local(like: Any, part: Tensor) -> Tensor:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def piece_of(tensor: Any) -> Piece:
    mesh, placements = tensor.device_mesh, tensor.placements
    here, term, divisor = mesh.get_coordinate(), 0, 1
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg"):
                raise Error(f"A DTensor is {placement!r}. Redistribute it before returning it.")
            term = term * mesh.size(axis) + here[axis]
            divisor *= mesh.size(axis) if placement.reduce_op == "avg" else 1
    copy = tuple(
        at if p.is_replicate() else slice(None) for at, p in zip(here, placements, strict=True)
    )
    group = tuple(mesh.mesh[copy].flatten().tolist())
    positions = tuple(_positions(tensor, axis) for axis in range(tensor.ndim))
    return Piece(group, tuple(tensor.shape), positions, term, divisor)


def _positions(tensor: Any, axis: int) -> tuple[int, ...] | None:
    """Found by sharding a row of numbers as that axis is sharded, whatever the scheme."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    cuts = [p if getattr(p, "dim", None) == axis else Replicate() for p in tensor.placements]
    if all(cut.is_replicate() for cut in cuts):
        return None
    shape = [length if other == axis else 1 for other, length in enumerate(tensor.shape)]
    numbers = torch.arange(tensor.shape[axis], device="cpu").view(shape)
    spread = distribute_tensor(numbers, tensor.device_mesh, cuts, src_data_rank=None)
    return tuple(local(spread).flatten().tolist())


def in_pieces(trace: Trace) -> Trace:
    """With plain tensors in place of DTensors, and `pieces` to say what they are part of."""
    reals: dict[str | Key, Tensor] = {key: result.real for key, result in trace.results.items()}
    reals.update(trace.state.tensors.items())
    outside = {key for key, t in reals.items() if is_dtensor(t) and _is_elsewhere(t)}
    pieces = {key: piece_of(t) for key, t in reals.items() if is_dtensor(t) and key not in outside}
    results = {
        key: Result(local(r.real), None if r.exact is None else local(r.exact), r.node)
        for key, r in trace.results.items()
        if key not in outside
    }
    tensors = {name: local(t) for name, t in trace.state.tensors.items() if name not in outside}
    state = dataclasses.replace(trace.state, tensors=tensors)
    return dataclasses.replace(trace, results=results, state=state, pieces=pieces)


def _is_elsewhere(tensor: Any) -> bool:
    return tensor.device_mesh.get_coordinate() is None
