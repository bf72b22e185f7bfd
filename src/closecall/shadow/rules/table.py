"""The table of built-in rules, and what they are written with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from closecall.shadow import private
from closecall.shadow.call import Call, widen

# A rule gets the widened call and the real one, and returns what the op would. None stands for
# an output that is only the kernel's working memory. If a rule raises, the op has no shadow.
Rule = Callable[[Call, Call], Any]

RULES: dict[str, Rule] = {}


def rule(*families: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        assert not RULES.keys() & set(families)
        RULES.update(dict.fromkeys(families, function))
        return function

    return register


@dataclass(frozen=True)
class InLayoutOf:
    """Values for an output that the kernel may pad, reshape or leave empty."""

    values: Tensor

    def fit(self, real: Tensor) -> Tensor | None:
        values = self.values
        if not real.numel():
            return None
        if real.numel() == values.numel():
            return values.reshape(real.shape)
        padded = widen(real)
        padded[tuple(map(slice, values.shape))] = values
        return padded


def gradients(
    forward: Callable[[list[Tensor]], Sequence[Tensor]],
    operands: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    """A backward kernel's result from its forward rule, without the state that the kernel saved."""
    with private.autograd_inside_dispatch():
        leaves = [operand.detach().clone().requires_grad_() for operand in operands]
        pairs = zip(forward(leaves), upstream, strict=False)
        total = torch.stack([(out * up.detach()).sum() for out, up in pairs if up is not None])
        return list(torch.autograd.grad(total.sum(), leaves, materialize_grads=True))
