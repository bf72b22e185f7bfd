"""Changes that keep the maths. Each edits a candidate in place."""

from collections.abc import Callable, Iterator
from random import Random
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.accuracy.architectures import Architecture
from benchmarks.accuracy.side import Side, override_forward

# With one of these the reference stays in float32, and only the candidate is narrow.
NARROWING = ("autocast", "cast down")


def _attention_kernel(side: Side, dtype: torch.dtype, rng: Random) -> None:
    # T5's stacks hold copies of the config.
    for module in side.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "sdpa"


def _experts_kernel(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.model.config._experts_implementation = "batched_mm"


def _batch_split(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.split_at = rng.choice((1, -1))


def _kv_cache(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.decode_steps = rng.randint(1, 2)


def _memory_format(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.to(memory_format=torch.channels_last)
    side.channels_last = True


def _checkpointing(side: Side, dtype: torch.dtype, rng: Random) -> None:
    def recompute(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for block in _blocks(side):
        override_forward(block, recompute)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList):
        yield from module
    else:
        for child in module.children():
            yield from _blocks(child)


def _autocast(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.autocast = dtype


def _cast_down(side: Side, dtype: torch.dtype, rng: Random) -> None:
    side.to(dtype)


REWRITES: dict[str, Callable[[Side, torch.dtype, Random], None]] = {
    "attention kernel": _attention_kernel,
    "experts kernel": _experts_kernel,
    "batch split": _batch_split,
    "KV cache": _kv_cache,
    "memory format": _memory_format,
    "checkpointing": _checkpointing,
    "autocast": _autocast,
    "cast down": _cast_down,
}

_CONFLICTS = (
    set(NARROWING),
    # A recomputed block would append to the cache a second time.
    {"KV cache", "checkpointing"},
)


def choose_rewrites(
    architecture: Architecture, dtype: torch.dtype, count: int, rng: Random
) -> tuple[str, ...]:
    """Up to `count` rewrites that suit the architecture and each other."""
    options = sorted(architecture.rewrites)
    if dtype != torch.float32:
        options += NARROWING if architecture.autocasts else ["cast down"]
    rng.shuffle(options)
    chosen: list[str] = []
    for name in options:
        if not any(conflict <= {*chosen, name} for conflict in _CONFLICTS):
            chosen.append(name)
    return tuple(chosen[:count])
