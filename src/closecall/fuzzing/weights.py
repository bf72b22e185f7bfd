"""Weights that sit at ones or zeros hide every fault in how they are used."""

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from closecall.backends.torch.discovery import Holdings, find_roots
from closecall.shadow import private

# Moves lie on a grid that bfloat16 holds exactly around 1, so every dtype gets the same values.
_GRID = 64


def constant_weights(side: Any) -> dict[str, Tensor]:
    state = Holdings(find_roots(side) if callable(side) else {}).state()
    found: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in state.tensors.items():
        # Other buffers are masks and tables, whose values are meant.
        is_weight = name in state.parameters or name.rpartition(".")[2].startswith("running_")
        has_floats = private.has_storage(tensor) and tensor.is_floating_point() and tensor.numel()
        if is_weight and has_floats and bool((tensor == 0).all() or (tensor == 1).all()):
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


def can_move_alike(reference: Any, candidate: Any) -> bool:
    """A side that has fused or folded such weights would not get the same values."""
    shapes = [
        Counter(t.shape for t in constant_weights(s).values()) for s in (reference, candidate)
    ]
    return shapes[0] == shapes[1]


@contextlib.contextmanager
def moved_weights(reference: Any, candidate: Any, seed: int) -> Iterator[None]:
    """A move depends on the shape, and on the name if both sides have the same names."""
    sides = constant_weights(reference), constant_weights(candidate)
    by_name = sides[0].keys() == sides[1].keys()
    # Both sides may hold the very same tensor.
    weights = {t.data_ptr(): (name, t.detach()) for side in sides for name, t in side.items()}
    with contextlib.ExitStack() as stack:
        for name, tensor in weights.values():
            key = f"{seed} {tuple(tensor.shape)} {name * by_name}"
            generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
            steps = torch.randint(_GRID, tensor.shape, generator=generator, device="cpu")
            # `data` leaves the version counter alone.
            stack.callback(tensor.data.copy_, tensor.clone())
            tensor.data.add_((steps / _GRID - 0.5).to(tensor))
        yield
