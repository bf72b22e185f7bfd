"""A bfloat16 output layer and loss, whole against a function whose backward walks the tokens in 512
chunks. It sums the weight gradient in a bfloat16 buffer, which soon stops taking small updates."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/axolotl-ai-cloud/axolotl/pull/1601"
VERDICT = "imprecise"
WHERE = ["ChunkedHeadLoss", "head"]
PHASE = "backward"


class ChunkedHeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        return F.cross_entropy((hidden @ weight.T).float(), labels)

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight, labels = ctx.saved_tensors
        delta = (hidden @ weight.T).float().softmax(-1) - F.one_hot(labels, len(weight))
        delta = (delta * (upstream / len(labels))).to(hidden.dtype)
        for_weight = torch.zeros_like(weight)
        for some_delta, some_hidden in zip(delta.T.chunk(512, 1), hidden.chunk(512), strict=False):
            for_weight += some_delta @ some_hidden
        return delta @ weight, for_weight, None


class Head(nn.Module):
    def __init__(self, chunked):
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(24, 32))
        self.chunked = chunked

    def forward(self, hidden, labels):
        if self.chunked:
            return ChunkedHeadLoss.apply(hidden, self.weight, labels)
        return F.cross_entropy((hidden @ self.weight.T).float(), labels)


class Tagger(nn.Module):
    def __init__(self, chunked):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 32), nn.Softplus())
        self.head = Head(chunked)

    def forward(self, x, labels):
        return self.head(self.trunk(x), labels)


def case():
    torch.manual_seed(0)
    ref, cand = Tagger(False).bfloat16(), Tagger(True).bfloat16()
    cand.load_state_dict(ref.state_dict())
    labels = torch.multinomial(torch.arange(1.0, 25) ** -2, 4096, replacement=True)
    return {"reference": ref, "candidate": cand, "args": (torch.randn(4096, 16).bfloat16(), labels)}
