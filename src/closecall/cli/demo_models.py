"""The demo's small bfloat16 transformer and its two ports."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.fused = heads, False
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.up = nn.Linear(width, 2 * width)
        self.act = nn.GELU(approximate="tanh")
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v)
        else:
            mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        x = x + mixed.transpose(1, 2).flatten(2)
        result: Tensor = x + self.down(self.act(self.up(x)))
        return result


def _stack(blocks: list[Block]) -> nn.Module:
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*blocks)))


def pairs() -> Iterator[tuple[str, dict[str, Any]]]:
    torch.manual_seed(0)
    blocks = [Block().bfloat16() for _ in range(4)]
    ported = copy.deepcopy(blocks)
    for block in ported:
        block.fused = True
    case = {
        "reference": _stack(blocks),
        "candidate": _stack(ported),
        "args": (torch.randn(2, 32, 64).bfloat16(),),
    }
    yield "1. A bfloat16 transformer, ported to fused attention.", case
    ported[2].act = nn.GELU()
    yield "2. The same port, with the wrong GELU in one block.", case


def allclose_says(reference: nn.Module, candidate: nn.Module, args: tuple[Tensor]) -> str:
    with torch.no_grad():
        gap = (reference(*args) - candidate(*args)).abs().max().item()
    return f"   allclose passes from atol={gap:.3g}. Is that small enough?"
