"""Faults of conversion: damaged parameters and buffers."""

from random import Random

import torch
from torch import Tensor, nn

from benchmarks.accuracy.faults.registry import fault


def _weights(module: nn.Module) -> list[Tensor]:
    return list(module.parameters(recurse=False))


def _matrices(module: nn.Module) -> list[Tensor]:
    return [weight for weight in _weights(module) if weight.ndim >= 2]


def _squares(module: nn.Module) -> list[Tensor]:
    return [weight for weight in _matrices(module) if weight.shape[-1] == weight.shape[-2] > 1]


def _buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in module.buffers(recurse=False) if buffer.is_floating_point()]


@fault("perturbed weight", lambda module: bool(_weights(module)))
def _perturbed_weight(module: nn.Module, rng: Random) -> str:
    weight, size = rng.choice(_weights(module)), rng.choice((1e-2, 1e-3, 1e-4))
    weight.copy_(weight * (1 + size * torch.randn(weight.shape).to(weight.device)))
    return f"relative noise of {size:g}"


@fault("transposed weight", lambda module: bool(_squares(module)))
def _transposed_weight(module: nn.Module, rng: Random) -> str:
    weight = rng.choice(_squares(module))
    weight.copy_(weight.mT.clone())
    return f"shape {list(weight.shape)}"


@fault("zeroed weight row", lambda module: bool(_matrices(module)))
def _zeroed_row(module: nn.Module, rng: Random) -> str:
    weight = rng.choice(_matrices(module))
    row = rng.randrange(len(weight))
    weight[row] = 0
    return f"row {row} of {len(weight)}"


@fault("dropped bias", lambda m: isinstance(m, nn.Linear | nn.Conv2d) and m.bias is not None)
def _dropped_bias(module: nn.Module, rng: Random) -> str:
    module.bias = None
    return "bias = None"


@fault("stale buffer", lambda module: bool(_buffers(module)))
def _stale_buffer(module: nn.Module, rng: Random) -> str:
    factor = rng.choice((0.9, 1.01, 1.001))
    rng.choice(_buffers(module)).mul_(factor)
    return f"times {factor}"
