"""The process-wide state that a side can read or change: random streams and backend flags."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from closecall.host.flags import apply_flags, read_flags
from closecall.host.turns import own_turn


@contextlib.contextmanager
def seeded_and_restored(seed: int) -> Iterator[None]:
    """Seeds every global random stream. Afterwards they and the flags are as they were."""
    with own_turn(), contextlib.ExitStack() as stack:
        stack.callback(apply_flags, read_flags())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in _generators():
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        # Under an outer autocast, weights that one run has cast would be reused by the next.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        yield


def stream_position() -> int:
    """A hash of where torch's random streams stand."""
    return hash(tuple(generator.get_state().numpy().tobytes() for generator in _generators()))


def _generators() -> list[torch.Generator]:
    """`torch.manual_seed` would also queue a seed for devices that have not started yet."""
    found = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            found += backend.default_generators
    if torch.backends.mps.is_available():
        found.append(torch.mps._get_default_mps_generator())
    return found
