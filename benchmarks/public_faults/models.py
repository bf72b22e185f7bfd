"""Small models that several faults are planted in."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, VOCABULARY = 32, 2, 60
HEAD = WIDTH // HEADS


def angles(positions, size=HEAD):
    return positions[:, None] * 10000 ** -(torch.arange(0, size, 2) / size)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD, 1e-6), nn.RMSNorm(HEAD, 1e-6)
        for norm in (self.q_norm, self.k_norm):
            nn.init.uniform_(norm.weight, 0.5, 1.5)

    def rotate(self, q, k, positions):
        table = angles(positions).repeat(1, 2)
        cos, sin = table.cos(), table.sin()
        return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin

    def prepare(self, q, k, positions):
        return self.rotate(self.q_norm(q), self.k_norm(k), positions)

    def attend(self, q, k, v):
        visible = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
        scores = (q @ k.mT / HEAD**0.5).masked_fill(~visible, -torch.inf)
        return scores.softmax(-1) @ v

    def forward(self, x, cache):
        q, k, v = (
            f(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        start = cache[self][0].shape[2] if self in cache else 0
        q, k = self.prepare(q, k, torch.arange(start, start + x.shape[1]))
        if start:
            k, v = torch.cat([cache[self][0], k], 2), torch.cat([cache[self][1], v], 2)
        cache[self] = k, v
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.LayerNorm(WIDTH),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH))

    def forward(self, x, cache):
        x = x + self.attention(self.norm1(x), cache)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, ids, cache=None):
        x, cache = self.embed(ids), {} if cache is None else cache
        for block in self.blocks:
            x = block(x, cache)
        return self.head(x)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def route(self, logits):
        weights, chosen = logits.softmax(-1).topk(2)
        return weights, chosen

    def forward(self, x):
        flat = x.flatten(0, 1)
        (weights, chosen), out = self.route(self.gate(flat)), torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows, slots = (chosen == number).nonzero(as_tuple=True)
            out.index_add_(0, rows, F.silu(expert(flat[rows])) * weights[rows, slots, None])
        return out.view_as(x)


def with_class(model, old, new):
    """A copy in which every module of one class runs another's code."""
    port = copy.deepcopy(model)
    for module in port.modules():
        if type(module) is old:
            module.__class__ = new
    return port


def tokens(rows=2, length=14):
    return torch.randint(1, VOCABULARY, (rows, length))


def in_chunks(model, sizes):
    def run(ids):
        cache = {}
        return torch.cat([model(part, cache) for part in ids.split(sizes, 1)], 1)

    return run


def pretrained_like(name, **settings):
    """A randomly initialised causal model of the transformers library."""
    import transformers

    config = getattr(transformers, f"{name}Config")(vocab_size=VOCABULARY, **settings)
    return getattr(transformers, f"{name}ForCausalLM")(config).eval()
