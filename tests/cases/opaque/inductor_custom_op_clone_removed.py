"""Eager against inductor on a delay line that shifts its history with a mutating custom op,
reading from a clone. The compiler drops the clone, so the op reads rows that it has already
overwritten."""

import copy
from collections import OrderedDict

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/198031"
VERDICT = "different"
WHERE = ["delay", "shift_rows", "history", "clone"]
PHASE = "forward"
LIVE = True


@torch.library.custom_op("delay_line::shift_rows", mutates_args=("target",))
def shift_rows(source: torch.Tensor, target: torch.Tensor) -> None:
    old, new = source.numpy(), target.numpy()
    for row in range(1, len(old)):
        new[row] = old[row - 1]


class Delay(nn.Module):
    def __init__(self, taps, width):
        super().__init__()
        self.register_buffer("history", torch.randn(taps, width))
        self.taps = nn.Parameter(torch.randn(taps, width) / taps)

    def forward(self, x):
        shift_rows(self.history.clone(), self.history)
        return x + (self.history * self.taps).sum(0)


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(
        OrderedDict(
            embed=nn.Linear(6, 8),
            delay=Delay(5, 8),
            act=nn.Tanh(),
            head=nn.Linear(8, 3),
        )
    ).requires_grad_(False)
    x = torch.randn(4, 6)
    torch.compiler.reset()
    cand = torch.compile(copy.deepcopy(ref))
    return {"reference": ref, "candidate": cand, "args": (x,)}
