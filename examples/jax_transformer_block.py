"""A transformer block in torch against its port to JAX: output and every gradient.

    python examples/jax_transformer_block.py --interleaved

The block pairs feature i with feature i + half for its rotary embedding. With --interleaved the
port pairs neighbours instead, as the other common layout does.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch import nn

import closecall

WIDTH, HEADS, LENGTH = 64, 4, 12
HEAD = WIDTH // HEADS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, eps=1e-6), nn.RMSNorm(WIDTH, eps=1e-6)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def rotate(self, x):
        angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** (-torch.arange(0, HEAD, 2) / HEAD)
        first, second = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.norm2(x))))


def rotate(x, interleaved):
    angles = jnp.arange(x.shape[-2])[:, None] * 10_000 ** (-jnp.arange(0, HEAD, 2) / HEAD)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def ported_block(weights, x, *, interleaved):
    def linear(name, h):
        with jax.named_scope(name):
            return h @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, h):
        with jax.named_scope(name):
            return (
                h
                * jax.lax.rsqrt((h * h).mean(-1, keepdims=True) + 1e-6)
                * weights[f"{name}.weight"]
            )

    heads = linear("qkv", norm("norm1", x)).reshape(*x.shape[:2], 3, HEADS, HEAD)
    q, k, v = heads.transpose(2, 0, 3, 1, 4)
    with jax.named_scope("rope"):
        q, k = rotate(q, interleaved), rotate(k, interleaved)
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), q @ k.mT / HEAD**0.5, -jnp.inf)
    x = x + linear("out", (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))
    return x + linear("down", jax.nn.silu(linear("up", norm("norm2", x))))


def case(interleaved=False):
    torch.manual_seed(0)
    block = Block()
    # Weights that are passed as arguments get gradients on both sides.
    weights = {name: p.detach().clone().requires_grad_() for name, p in block.named_parameters()}
    return {
        "reference": lambda weights, x: torch.func.functional_call(block, weights, (x,)),
        "candidate": jax.jit(functools.partial(ported_block, interleaved=interleaved)),
        "args": (weights, torch.randn(2, LENGTH, WIDTH, requires_grad=True)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interleaved", action="store_true")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
