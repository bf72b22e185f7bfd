"""A small transformer, and a port of it that keeps its values in other layouts than torch does."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, TOKENS, VOCABULARY = 64, 4, 24, 96
HEAD = WIDTH // HEADS


def frequencies(base):
    return base ** -(torch.arange(0, HEAD, 2) / HEAD)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        for norm in (self.norm1, self.norm2):
            nn.init.normal_(norm.weight, 1, 0.2)

    def forward(self, x, angles):
        def rotated(t):
            first, second = t.chunk(2, -1)
            return t * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        parts = self.qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.register_buffer("frequencies", frequencies(1e4))
        nn.init.normal_(self.embed.weight, 0, 0.2)

    def forward(self, ids):
        angles = torch.outer(torch.arange(ids.shape[1]), self.frequencies).repeat(1, 2)
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(x)


@torch.no_grad()
def run_port(model, ids, dtype=torch.float32, fault=None, where=1):
    """Every value by name. It has no batch axis, and its rotary pairs lie side by side."""
    taps = {}

    def tap(name, value):
        taps[f"t{len(taps):02}.{name}"] = value.to(dtype)
        return value.to(dtype).float()

    def linear(name, layer, x):
        product = x @ layer.weight.to(dtype).float().T
        tap(f"{name}_before_bias", product)
        return tap(name, product + layer.bias)

    x = tap("embedded", model.embed.weight[ids[0]])
    for number, block in enumerate(model.blocks):
        bug = fault if number == where else None

        def norm(name, layer, x, bug=bug):
            eps = 1e-6 if bug == "epsilon" and name == "norm1" else 1e-5
            scale = 1.05 if bug == "norm weight" and name == "norm2" else 1
            return tap(name, x / (x.square().mean(-1, True) + eps).sqrt() * layer.weight * scale)

        def rotated(name, t, bug=bug):
            angles = torch.outer(torch.arange(len(t)), frequencies(2e4 if bug == "base" else 1e4))
            pairs = t.unflatten(-1, (-1, 2)) if bug == "pairs" else t.unflatten(-1, (2, -1)).mT
            turned = torch.view_as_complex(pairs.contiguous()) * torch.exp(1j * angles)[:, None]
            return tap(name, torch.view_as_real(turned).flatten(1)).view(-1, HEADS, HEAD)

        qkv = linear("qkv", block.qkv, norm("norm1", block.norm1, x))
        q, k, v = qkv.view(-1, 3, HEADS, HEAD).unbind(1)
        scores = torch.einsum("thd,shd->hts", rotated("q", q), rotated("k", k)) / HEAD**0.5
        chances = (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1)
        mixed = tap("attention", torch.einsum("hts,shd->dht", chances, v))
        x = tap("middle", x + linear("out", block.out, mixed.permute(2, 1, 0).flatten(1)))
        up = model.blocks[0].up if bug == "other layer" else block.up
        hidden = linear("up", up, norm("norm2", block.norm2, x))
        hidden = tap(
            "gelu", functional.gelu(hidden, approximate="tanh" * (bug == "gelu") or "none")
        )
        x = tap("block", x + linear("down", block.down, hidden))
    taps["logits"] = (x @ model.head.weight.to(dtype).float().T + model.head.bias).to(dtype)
    return taps


class Engine:
    """The port as a side that gives NumPy arrays."""

    def __init__(self, model, **options):
        ids = torch.arange(TOKENS)[None]
        self._taps = {n: t.float().numpy() for n, t in run_port(model, ids, **options).items()}

    def __call__(self, ids):
        return self._taps["logits"][None].copy()

    def intermediates(self, ids):
        return self._taps
