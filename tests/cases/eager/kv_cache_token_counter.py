"""One full pass against prefill plus cached decoding. The cache advances its token count as soon as
the first layer has written, so the later layers rotate each decoded token one position too far."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/fla-org/flash-linear-attention/issues/766"
VERDICT = "different"
WHERE = ["blocks.1.attn", "next_position"]
PHASE = "forward"


class Cache:
    def __init__(self):
        self.entries, self.count = {}, 0

    def next_position(self, layer):
        return self.count if layer in self.entries else 0

    def extend(self, layer, k, v):
        if layer == 0:
            self.count += k.shape[2]
        if layer in self.entries:
            k, v = (torch.cat(pair, 2) for pair in zip(self.entries[layer], (k, v), strict=False))
        self.entries[layer] = k, v
        return k, v


def rotate(x, start):
    rate = 10000.0 ** (-torch.arange(8) / 8)
    angle = (start + torch.arange(x.shape[2]))[:, None] * rate
    a, b = x.chunk(2, -1)
    return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.qkv, self.out = layer, nn.Linear(48, 144), nn.Linear(48, 48)

    def forward(self, x, cache):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 16)).permute(2, 0, 3, 1, 4)
        start = cache.next_position(self.layer) if cache else 0
        q, k = rotate(q, start), rotate(k, start)
        if cache:
            k, v = cache.extend(self.layer, k, v)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=x.shape[1] > 1)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(48), Attention(layer)
        self.mlp = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 48))

    def forward(self, x, cache):
        x = x + self.attn(self.norm(x), cache)
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, prompt=None):
        super().__init__()
        self.prompt = prompt
        self.embed = nn.Embedding(60, 48)
        self.blocks = nn.ModuleList(Block(i) for i in range(3))
        self.head = nn.Linear(48, 60)

    def step(self, ids, cache):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x)

    def forward(self, ids):
        if self.prompt is None:
            return self.step(ids, None)
        cache = Cache()
        pieces = [ids[:, : self.prompt], *ids[:, self.prompt :].split(1, 1)]
        return torch.cat([self.step(piece, cache) for piece in pieces], 1)


def case():
    torch.manual_seed(0)
    ref, cand = Decoder(), Decoder(prompt=10)
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.randint(60, (2, 14)),)}
