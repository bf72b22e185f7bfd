"""Scaled dot-product attention on its math backend against the blocked CPU kernel, forward and
backward. The two return other strides and other last digits; given the same output gradient they
agree."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/133671"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Net(nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.backend = backend
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4).unbind(0)
        with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, self.backend)):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def case():
    torch.manual_seed(0)
    ref, cand = Net("MATH"), Net("FLASH_ATTENTION")
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(2, 70, 32, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
