"""What else a side can get at, through closures, globals, attributes and hooks."""

import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from closecall.backends.torch.discovery import from_torch, references
from closecall.backends.torch.snapshot import GENERATORS
from closecall.shadow import private, pytrees

# Bounds that keep a closure over a data set from being crawled. A module adds no depth.
_MAX_DEPTH = 8
_MAX_OBJECTS = 50_000
_MAX_CHILDREN = 2_000
# A global of `forward`, or of a function that it calls. Further on lies the rest of its library.
_DEPTH_FROM_FORWARD = 2
# Tables are small. Larger arrays are data or weights, and not worth a copy.
_ARRAY_BYTES = 2**25
# They step or draw, so a call changes them.
_TRAINERS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
_SCRIPTS = (torch.jit.ScriptModule, torch.ScriptFunction, torch.ScriptMethod)
_NOT_FOLLOWED = (str, int, float, type, types.ModuleType, types.NoneType, random.SystemRandom)


@dataclass
class Reach:
    # Optimizers, schedulers, gradient scalers and random generators.
    stateful: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    # Copies of float NumPy arrays.
    arrays: list[Tensor] = field(default_factory=list)
    has_torchscript: bool = False


def reach_of(*starts: object) -> Reach:
    found, room = Reach(), _ARRAY_BYTES
    seen: dict[int, Any] = {}
    queue = deque((start, 0) for start in starts)
    while queue and len(seen) < _MAX_OBJECTS:
        value, depth = queue.popleft()
        if id(value) in seen or isinstance(value, _NOT_FOLLOWED):
            continue
        seen[id(value)] = value
        found.has_torchscript |= isinstance(value, _SCRIPTS)
        if isinstance(value, Tensor):
            found.tensors.append(value)
        elif isinstance(value, _TRAINERS + GENERATORS):
            found.stateful.append(value)
        elif type(value) is np.ndarray and value.dtype.kind == "f" and value.nbytes <= room:
            found.arrays += [t for t in [pytrees.as_tensor(value)] if t is not None]
            room -= value.nbytes
        if isinstance(value, nn.Module):
            # Most of a module's attributes are empty tables of hooks.
            own = (v for v in vars(value).values() if not isinstance(v, dict | set) or len(v))
            queue.extend((child, 0) for child in own)
            if not from_torch(type(value)):
                queue.append((type(value).forward, _MAX_DEPTH - _DEPTH_FROM_FORWARD))
        elif depth < _MAX_DEPTH:
            queue.extend((child, depth + 1) for child in islice(_next_to(value), _MAX_CHILDREN))
    return found


def _next_to(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield from private.hooks_on(value)
    elif isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, (*_TRAINERS, Mapping)):
        # A mapping's own `items` may import modules or read files.
        yield from getattr(value, "__dict__", {}).values()
    else:
        yield from (child for _, child in references("", private.unwrapped_hook(value)))
