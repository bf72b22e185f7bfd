"""A grouped state-space mixer as a step-by-step recurrence, against its chunked form, which tiles
the groups over the heads where it should repeat each group in place."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.mamba2.modeling_mamba2 import segment_sum

SOURCE = "https://github.com/huggingface/transformers/pull/37533"
VERDICT = "different"
WHERE = ["chunked_scan"]
PHASE = "forward"
HEADS, GROUPS, STATE, WIDTH = 8, 2, 8, 8


def stepwise_scan(x, decay, B, C):
    B, C = B.repeat_interleave(HEADS // GROUPS, 2), C.repeat_interleave(HEADS // GROUPS, 2)
    state, out = x.new_zeros(len(x), HEADS, WIDTH, STATE), []
    for t in range(x.shape[1]):
        state = state * decay[:, t].exp()[..., None, None] + x[:, t, ..., None] * B[:, t, :, None]
        out.append((state * C[:, t, :, None]).sum(-1))
    return torch.stack(out, 1)


def chunked_scan(x, decay, B, C, size=8):
    B, C = B.repeat(1, 1, HEADS // GROUPS, 1), C.repeat(1, 1, HEADS // GROUPS, 1)
    state, out = x.new_zeros(len(x), HEADS, WIDTH, STATE), []
    for xs, a, b, c in zip(*(t.split(size, 1) for t in (x, decay, B, C)), strict=False):
        a = a.transpose(1, 2)
        within, total = segment_sum(a).exp(), a.cumsum(-1).exp()
        out.append(
            torch.einsum("blhn,bshn,bhls,bshp->blhp", c, b, within, xs)
            + torch.einsum("blhn,bhpn,bhl->blhp", c, state, total)
        )
        state = state * total[..., -1, None, None] + torch.einsum(
            "bshn,bhs,bshp->bhpn", b, within[:, :, -1], xs
        )
    return torch.cat(out, 1)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(32, HEADS * WIDTH + 2 * GROUPS * STATE + HEADS)
        self.A_log = nn.Parameter(torch.rand(HEADS))
        self.out_proj = nn.Linear(HEADS * WIDTH, 32)
        self.scan = stepwise_scan

    def forward(self, u):
        x, B, C, dt = self.in_proj(u).split(
            [HEADS * WIDTH, GROUPS * STATE, GROUPS * STATE, HEADS], -1
        )
        dt = F.softplus(dt - 2)
        x = F.silu(x).unflatten(-1, (HEADS, WIDTH)) * dt[..., None]
        y = self.scan(
            x,
            -self.A_log.exp() * dt,
            B.unflatten(-1, (GROUPS, STATE)),
            C.unflatten(-1, (GROUPS, STATE)),
        )
        return u + self.out_proj(y.flatten(2))


def case(dtype=torch.float32):
    torch.manual_seed(0)
    ref = nn.Sequential(Mixer(), Mixer()).to(dtype)
    cand = copy.deepcopy(ref)
    for mixer in cand:
        mixer.scan = chunked_scan
    return {"reference": ref, "candidate": cand, "args": (torch.randn(2, 24, 32).to(dtype),)}
