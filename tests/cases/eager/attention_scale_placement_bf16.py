"""A twelve-layer bfloat16 attention stack that applies the same score scale to the queries on one
side and to their products with the keys on the other. Depth amplifies the one moved rounding."""

import torch
from torch import nn

SOURCE = "https://github.com/huggingface/transformers/pull/33298"
VERDICT = "rounding"
WHERE = []
PHASE = None


class Layer(nn.Module):
    def __init__(self, on_queries):
        super().__init__()
        self.on_queries = on_queries
        self.norm, self.qkv, self.out = nn.LayerNorm(48), nn.Linear(48, 144), nn.Linear(48, 48)
        nn.init.normal_(self.qkv.weight, std=0.22)
        nn.init.normal_(self.out.weight, std=0.15)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 24)).permute(2, 0, 3, 1, 4)
        scale = 24**-0.5
        scores = (q * scale) @ k.mT if self.on_queries else (q @ k.mT) * scale
        return x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def build(on_queries):
    return nn.Sequential(*(Layer(on_queries) for _ in range(12))).bfloat16()


def case():
    torch.manual_seed(0)
    ref, cand = build(True), build(False)
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(4, 24, 48).bfloat16().requires_grad_()
    return {"reference": ref, "candidate": cand, "args": (x,)}
