"""A small vision transformer in evaluation mode. One block of the candidate uses the fused
attention call and hands it the dropout rate whatever the mode, so its output is random."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/huggingface/pytorch-image-models/pull/1978"
VERDICT = "different"
WHERE = ["blocks.2.attn"]
PHASE = "forward"


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.drop = nn.Linear(48, 144), nn.Linear(48, 48), nn.Dropout(0.02)
        self.fused = False

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 16)).permute(2, 0, 3, 1, 4)
        if self.fused:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p)
        else:
            y = self.drop((q @ k.mT / 4).softmax(-1)) @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.LayerNorm(48), Attention()
        self.mlp = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 96), nn.GELU(), nn.Linear(96, 48))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.mlp(x)


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 48, 4, 4)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(48, 10)

    def forward(self, image):
        return self.head(self.blocks(self.patches(image).flatten(2).mT).mean(1))


def case():
    torch.manual_seed(0)
    ref = Vit().eval()
    cand = copy.deepcopy(ref)
    cand.blocks[2].attn.fused = True
    return {"reference": ref, "candidate": cand, "args": (torch.randn(3, 3, 24, 24),)}
