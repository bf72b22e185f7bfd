"""A bfloat16 gated feed-forward layer against an opaque fused kernel that works in float32 and
rounds once. They disagree in the third digit, and the kernel is the nearer to float64."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/lablup/mlxcel/issues/1045"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


@torch.library.custom_op("fused_kernels::gated_mlp", mutates_args=())
def gated_mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    a, w_up, w_down = (t.detach().float().numpy() for t in (x, up, down))
    gate, value = np.split(a @ w_up.T, 2, axis=-1)
    return torch.from_numpy((gate / (1 + np.exp(-gate)) * value) @ w_down.T).to(x.dtype)


gated_mlp.register_fake(lambda x, up, down: x.new_empty(*x.shape[:-1], down.shape[0]))


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fused = False
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x):
        if self.fused:
            return gated_mlp(x, self.up.weight, self.down.weight)
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.down(F.silu(gate) * value)


def case():
    torch.manual_seed(0)
    ref = nn.Sequential(nn.RMSNorm(48, eps=1e-6), FeedForward(48), nn.Linear(48, 12, bias=False))
    ref = ref.bfloat16().requires_grad_(False)
    cand = copy.deepcopy(ref)
    cand[1].fused = True
    return {"reference": ref, "candidate": cand, "args": (torch.randn(30, 48).bfloat16(),)}
