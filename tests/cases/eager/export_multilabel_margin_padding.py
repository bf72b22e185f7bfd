"""Eager against an exported program lowered to core ATen, on a multi-label margin loss with label
lists padded by -1. The decomposition also charges a loss for the padding slots."""

import copy

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/185464"
VERDICT = "different"
WHERE = ["criterion", "multilabel_margin_loss"]
PHASE = "forward"
LIVE = True


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 6))
        self.criterion = nn.MultiLabelMarginLoss(reduction="none")

    def forward(self, x, labels):
        return self.criterion(self.body(x), labels)


def case():
    torch.manual_seed(0)
    ref = Tagger()
    x = torch.randn(5, 10)
    labels = torch.rand(5, 6).argsort(1)
    labels[torch.arange(6) >= torch.tensor([1, 3, 2, 4, 2])[:, None]] = -1
    cand = torch.export.export(copy.deepcopy(ref), (x, labels)).run_decompositions().module()
    return {"reference": ref, "candidate": cand, "args": (x, labels)}
