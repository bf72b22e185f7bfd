"""Near-ties that only move gradients, in a run that cannot be repeated.

At a ReLU or a max pooling, rounding can flip which elements get a gradient. A comparison runs
again and steers the program to the exact side. A recording must leave the program alone, so in
the backward pass its shadow takes the exact side by itself, and stays the exact function.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from closecall.shadow import private
from closecall.shadow.call import Call
from closecall.shadow.decisions import Decisions
from closecall.shadow.storage import copy_of_storage, laid_over
from closecall.types.precision import is_float


def in_backward() -> bool:
    """Not while a checkpoint repeats its forward pass, which must decide as it did before."""
    return private.running_backward_node() is not None and not torch.is_grad_enabled()


class ExactInBackward(Decisions):
    """For decisions with a float result."""

    # Those of the flips at which the shadow stayed exact.
    diverged = 0

    def _pin(self, flipped: Tensor, real: Tensor, exact: Tensor) -> Tensor:
        before = self.flips
        pinned = super()._pin(flipped, real, exact)
        if not in_backward():
            return pinned
        self.diverged += self.flips - before
        return exact


@dataclass
class _Choice:
    exact: UntypedStorage
    # The nodes of the decisions that it comes from.
    decisions: set[int] = field(default_factory=set)


class ExactChoices:
    """The exact values of indices and masks, where a near-tie made them differ from the real."""

    def __init__(self) -> None:
        self._held: weakref.WeakKeyDictionary[UntypedStorage, _Choice] = weakref.WeakKeyDictionary()
        # Decisions whose real result the shadow had to follow after all.
        self.followed: set[int] = set()

    def any_in(self, call: Call) -> bool:
        return bool(self._held) and any(map(self._choice, call.tensors()))

    def store(self, real: Tensor, exact: Tensor, decisions: set[int]) -> None:
        choice = self._choice(real) or _Choice(copy_of_storage(real))
        laid_over(choice.exact, real, real.dtype).copy_(exact)
        choice.decisions |= decisions
        self._held[real.untyped_storage()] = choice

    def exact(self, tensor: Tensor, default: Tensor) -> Tensor:
        choice = self._choice(tensor)
        return default if choice is None else laid_over(choice.exact, tensor, tensor.dtype)

    def decisions_behind(self, call: Call) -> set[int]:
        choices = filter(None, map(self._choice, call.tensors()))
        return {node for choice in choices for node in choice.decisions}

    def follow(self, tensor: Tensor) -> None:
        """It steers the forward pass or a shape, or is a result. Only its real value will do."""
        if choice := self._choice(tensor):
            self.followed |= choice.decisions
            del self._held[tensor.untyped_storage()]

    def _choice(self, tensor: Tensor) -> _Choice | None:
        if is_float(tensor) or not private.has_storage(tensor):
            return None
        return self._held.get(tensor.untyped_storage())
