"""Faults of kernels: a wrong output or gradient, in any layer."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.accuracy.faults.registry import fault
from benchmarks.accuracy.side import override_forward

Edit = Callable[[Tensor], Tensor]


def _is_leaf(module: nn.Module) -> bool:
    return not any(True for _ in module.children())


def _edit_output(module: nn.Module, edit: Edit) -> None:
    def forward(_: nn.Module, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    override_forward(module, forward)


class _EditGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edit: Edit) -> Tensor:
        ctx.edit = edit
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.edit(gradient), None


@fault("output scale", _is_leaf)
def _output_scale(module: nn.Module, rng: Random) -> str:
    excess = rng.choice((1e-2, 1e-3, 1e-4, 1e-5))
    _edit_output(module, lambda x: x * (1 + excess))
    return f"times 1 + {excess:g}"


@fault("wrong element", _is_leaf)
def _wrong_element(module: nn.Module, rng: Random) -> str:
    where, offset = rng.random(), rng.choice((1.0, 0.1, 0.01))

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        x[tuple(int(where * size) for size in x.shape)] += offset
        return x

    _edit_output(module, edit)
    return f"one output element is off by {offset}"


@fault("wrong row", _is_leaf)
def _wrong_row(module: nn.Module, rng: Random) -> str:
    factor = rng.choice((0.0, 0.9, 0.99))

    def edit(x: Tensor) -> Tensor:
        x = x.clone()
        x[(-1,) * (x.ndim - 1)] *= factor
        return x

    _edit_output(module, edit)
    return f"last output row times {factor}"


_WRONG_GRADIENTS: dict[str, Edit] = {
    "halved": lambda gradient: gradient * 0.5,
    "times 1.01": lambda gradient: gradient * 1.01,
    "times 1.0001": lambda gradient: gradient * 1.0001,
    "clipped to 1": lambda gradient: gradient.clamp(-1, 1),
    "without its last column": lambda gradient: F.pad(gradient[..., :-1], (0, 1)),
}


@fault("wrong backward", _is_leaf)
def _wrong_backward(module: nn.Module, rng: Random) -> str:
    name = rng.choice(list(_WRONG_GRADIENTS))
    _edit_output(module, lambda x: _EditGradient.apply(x, _WRONG_GRADIENTS[name]))
    return f"gradient {name}"


@fault("detached branch", lambda module: hasattr(module, "weight") and _is_leaf(module))
def _detached_branch(module: nn.Module, rng: Random) -> str:
    override_forward(module, lambda _, forward, x, *rest, **kw: forward(x.detach(), *rest, **kw))
    return "input detached"


@fault("hidden downcast", _is_leaf, "imprecise")
def _hidden_downcast(module: nn.Module, rng: Random) -> str:
    narrow = rng.choice((torch.float16, torch.bfloat16))
    _edit_output(module, lambda x: x.to(narrow).to(x.dtype))
    return f"output passes through {narrow}"
