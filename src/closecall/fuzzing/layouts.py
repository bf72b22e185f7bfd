"""The same values in other places in memory, for an input or an incoming gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from closecall.shadow import private, pytrees


class Layout(NamedTuple):
    # Completes "args[0] ...".
    words: str
    # The least number of dimensions on which it changes anything.
    rank: int
    change: Callable[[Tensor], Tensor]


def _within(tensor: Tensor, shape: tuple[int, ...], part: Callable[[Tensor], Tensor]) -> Tensor:
    """The gaps hold a value that is valid, as a label must be, and that shows if it is read."""
    room = tensor.flatten()[-1].expand(shape).clone(memory_format=torch.contiguous_format)
    view = part(room.mul_(-2) if room.is_floating_point() and room.element_size() > 1 else room)
    return view.copy_(tensor)


def _padded(x: Tensor) -> Tensor:
    # Rows stay aligned to 16 bytes, if they were.
    return _within(x, (*x.shape[:-1], x.size(-1) + 16), lambda room: room[..., : x.size(-1)])


def _stepped(x: Tensor) -> Tensor:
    return _within(x, (*x.shape[:-1], 2 * x.size(-1)), lambda room: room[..., ::2])


def _shifted(x: Tensor) -> Tensor:
    return _within(x, (x.numel() + 1,), lambda room: room[1:].view(x.shape))


def _swapped(first: int, second: int) -> Callable[[Tensor], Tensor]:
    return lambda x: x.transpose(first, second).contiguous().transpose(first, second)


LAYOUTS: dict[str, Layout] = {
    "transposed": Layout("is a transposed view", 2, _swapped(-1, -2)),
    "padded": Layout("is a slice of longer rows", 2, _padded),
    "stepped": Layout("has a stride of 2", 1, _stepped),
    "expanded": Layout("is expanded along its first dimension", 1, lambda x: x[:1].expand(x.shape)),
    "permuted": Layout("has its outer dimensions swapped in memory", 3, _swapped(-2, -3)),
    "shifted": Layout("starts at an offset in its storage", 1, _shifted),
}
GRADIENT_LAYOUTS: dict[str, Layout] = {
    "uniform": Layout(
        "is one number, expanded, as after sum()",
        1,
        lambda x: x.flatten()[0].clone().expand(x.shape),
    ),
    **{name: LAYOUTS[name] for name in ("transposed", "padded", "stepped", "permuted")},
}


@dataclass(frozen=True)
class WithGradientLayout:
    """A `select` that also changes the layout of the gradients which flow back into a side."""

    layout: str
    select: Callable[[Any], Any] | None

    def __call__(self, returned: Any) -> Any:
        selected = self.select(returned) if self.select else returned
        _, rank, change = GRADIENT_LAYOUTS[self.layout]
        for _, leaf in pytrees.leaves(selected, "output"):
            computed = isinstance(leaf, Tensor) and leaf.grad_fn and private.has_storage(leaf)
            if computed and leaf.ndim >= rank and leaf.numel():
                leaf.register_hook(lambda gradient: None if gradient is None else change(gradient))
        return selected
