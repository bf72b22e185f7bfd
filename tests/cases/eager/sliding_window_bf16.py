"""A bfloat16 decoder that alternates global and windowed layers. The candidate reads the window as
the distance it may look back, so it sees 129 keys instead of 128; early positions are untouched."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/huggingface/transformers/issues/39408"
VERDICT = "different"
WHERE = ["blocks.1.attn", "band_by_reach"]
PHASE = "forward"


def band_by_count(gap, window):
    return (gap >= 0) & (gap < window)


def band_by_reach(gap, window):
    return (gap >= 0) & (gap <= window)


class Attention(nn.Module):
    def __init__(self, band, window):
        super().__init__()
        self.band, self.window = band, window
        self.qkv, self.out = nn.Linear(64, 192, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        at = torch.arange(x.shape[1])
        gap = at[:, None] - at
        visible = self.band(gap, self.window) if self.window else gap >= 0
        y = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, band, window):
        super().__init__()
        self.norm, self.attn = nn.RMSNorm(64, 1e-6), Attention(band, window)
        self.mlp = nn.Sequential(
            nn.RMSNorm(64, 1e-6), nn.Linear(64, 128), nn.SiLU(), nn.Linear(128, 64)
        )

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, band):
        super().__init__()
        self.embed = nn.Embedding(90, 64)
        self.blocks = nn.Sequential(*(Block(band, w) for w in (None, 128, None, 128)))
        self.head = nn.Linear(64, 90)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids)))


def case():
    torch.manual_seed(0)
    ref, cand = Decoder(band_by_count).bfloat16(), Decoder(band_by_reach).bfloat16()
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.randint(90, (1, 144)),)}
