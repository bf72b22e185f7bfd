"""Faults of porting: a layer with another setting or formula."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.accuracy.faults.registry import fault
from benchmarks.accuracy.side import override_forward


def _eps_name(module: nn.Module) -> str | None:
    return next((name for name in ("eps", "variance_epsilon") if hasattr(module, name)), None)


@fault("norm eps", lambda module: _eps_name(module) is not None)
def _norm_eps(module: nn.Module, rng: Random) -> str:
    name = str(_eps_name(module))
    old = getattr(module, name)
    setattr(module, name, rng.choice([eps for eps in (1e-12, 1e-6, 1e-5, 1e-3) if eps != old]))
    return f"{old:g} -> {getattr(module, name):g}"


@fault("norm statistics", lambda module: type(module) is nn.LayerNorm)
def _norm_statistics(module: nn.Module, rng: Random) -> str:
    unbiased = rng.random() < 0.5

    def forward(norm: nn.Module, _: Callable[..., Any], x: Tensor) -> Tensor:
        wide = x.float()
        variance = wide.var(-1, keepdim=True, correction=int(unbiased))
        scale = torch.rsqrt((variance if unbiased else variance.detach()) + norm.eps)
        return ((wide - wide.mean(-1, keepdim=True)) * scale * norm.weight + norm.bias).to(x.dtype)

    override_forward(module, forward)
    return "unbiased variance" if unbiased else "no gradient through the variance"


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "erf GELU": F.gelu,
    "tanh GELU": partial(F.gelu, approximate="tanh"),
    "Mish": F.mish,
    "leaky ReLU": F.leaky_relu,
}
# Each activation is swapped for its nearest neighbour.
_NEIGHBOURS = {
    "GELUActivation": "tanh GELU",
    "GELU": "tanh GELU",
    "NewGELUActivation": "erf GELU",
    "GELUTanh": "erf GELU",
    "SiLUActivation": "Mish",
    "SiLU": "Mish",
    "ReLU": "leaky ReLU",
}


@fault("activation", lambda module: type(module).__name__ in _NEIGHBOURS)
def _activation(module: nn.Module, rng: Random) -> str:
    neighbour = _NEIGHBOURS[type(module).__name__]
    override_forward(module, lambda _, original, x: _ACTIVATIONS[neighbour](x))
    return f"{type(module).__name__} -> {neighbour}"


@fault("attention scale", lambda module: hasattr(module, "scaling"))
def _attention_scale(module: nn.Module, rng: Random) -> str:
    factor = rng.choice((0.5, 2**0.5, 1.02, 1.001))
    module.scaling *= factor
    return f"times {factor:.4g}"


@fault("padding mode", lambda m: isinstance(m, nn.Conv1d | nn.Conv2d) and any(m.padding))
def _padding_mode(module: nn.Module, rng: Random) -> str:
    module.padding_mode = "replicate"
    return "zeros -> replicate"


@fault("dropout left on", lambda module: isinstance(module, nn.Dropout))
def _dropout_left_on(module: nn.Module, rng: Random) -> str:
    module.train().p = rng.choice((0.01, 0.1))
    return f"p = {module.p}"
