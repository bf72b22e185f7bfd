"""Pretrained distilgpt2: eager attention against sdpa, as it is and with three small faults.

python examples/distilgpt2_attention.py --dtype bfloat16 --fault eps
"""

import argparse
import copy

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import closecall

MODEL = "distilbert/distilgpt2"
TEXT = "Two computations should agree, and they do not. Is it rounding, or is it a bug?"


class ForgetfulNorm(torch.autograd.Function):
    """Layer norm whose backward forgets that the mean depends on the input."""

    @staticmethod
    def forward(ctx, x, eps):
        centred = x.float() - x.float().mean(-1, keepdim=True)
        scale = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        ctx.save_for_backward(centred * scale, scale)
        return (centred * scale).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        unit, scale = ctx.saved_tensors
        along = (upstream * unit).mean(-1, keepdim=True)
        return (scale * (upstream - unit * along)).to(upstream.dtype), None


class CustomNorm(nn.LayerNorm):
    def forward(self, x):
        return ForgetfulNorm.apply(x, self.eps) * self.weight + self.bias


def change_eps(blocks):
    blocks[2].ln_1.eps = 1e-6


def swap_activation(blocks):
    blocks[3].mlp.act = nn.GELU()


def break_backward(blocks):
    blocks[4].ln_2.__class__ = CustomNorm


FAULTS = {"eps": change_eps, "gelu": swap_activation, "backward": break_backward}


def case(fault=None, dtype="float32", device="cpu"):
    reference = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager")
    reference.to(device, getattr(torch, dtype))
    candidate = copy.deepcopy(reference)
    candidate.set_attn_implementation("sdpa")
    if fault:
        FAULTS[fault](candidate.transformer.h)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").to(device)
    return {"reference": reference, "candidate": candidate, "kwargs": dict(tokens)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    print(closecall.compare(**case(**vars(parser.parse_args()))))
