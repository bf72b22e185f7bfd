"""The process-wide state that a side can read or change: random streams and backend flags."""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from closecall.host.heap import glibc

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]

_M_PERTURB = -6
# As a float of any width, this byte repeated is huge or NaN.
_POISON = 0x7F


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


_FLAGS: tuple[Setting, ...] = (
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp),
    (torch.backends.cuda.math_sdp_enabled, torch.backends.cuda.enable_math_sdp),
    (torch.backends.cuda.mem_efficient_sdp_enabled, torch.backends.cuda.enable_mem_efficient_sdp),
    (torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    *(
        _attribute(torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction")
        for dtype in ("fp16", "bf16")
    ),
    _attribute(torch.backends.mkldnn, "enabled"),
    *(
        _attribute(torch.backends.cudnn, name)
        for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
    ),
)


@contextlib.contextmanager
def seeded_and_restored(seed: int) -> Iterator[None]:
    generators = _generators()
    streams: list[Setting] = [
        (random.getstate, random.setstate),
        (np.random.get_state, np.random.set_state),
        *((generator.get_state, generator.set_state) for generator in generators),
    ]
    with contextlib.ExitStack() as stack:
        for get, put in streams:
            stack.callback(put, get())
        for get, put in _FLAGS:
            # The TF32 getters raise once a program has mixed the old and the new API.
            with contextlib.suppress(RuntimeError):
                stack.callback(_put_back, get, put, get())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in generators:
            generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def poisoned_memory() -> Iterator[None]:
    """glibc can fill each new block, which also reaches NumPy, C++ and compiled kernels."""
    if not (libc := glibc()):
        yield
        return
    mallopt, given = libc.mallopt, os.environ.get("MALLOC_PERTURB_", "")
    try:
        mallopt(_M_PERTURB, _POISON ^ 0xFF)
        yield
    finally:
        mallopt(_M_PERTURB, int(given) if given.isdigit() else 0)


def _put_back(get: Callable[[], Any], put: Callable[[Any], Any], value: Any) -> None:
    with contextlib.suppress(RuntimeError):
        if get() == value:
            return
    put(value)


def _generators() -> list[torch.Generator]:
    """`torch.manual_seed` would also queue a seed for devices that have not started yet."""
    found = [torch.default_generator]
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            found += backend.default_generators
    if torch.backends.mps.is_available():
        found.append(torch.mps._get_default_mps_generator())
    return found
