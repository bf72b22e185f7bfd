"""Token-mean loss over a whole batch against the average of four micro-batch means. The rows hold
different numbers of labelled tokens, so the second weights the tokens unequally."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/meta-pytorch/torchtune/pull/1875"
VERDICT = "different"
WHERE = ["accumulate_losses", "MicroBatchStep"]
PHASE = "forward"


def token_loss(lm, ids, labels):
    return F.cross_entropy(lm(ids).flatten(0, 1), labels.flatten(), ignore_index=-100)


def accumulate_losses(lm, ids, labels, parts):
    total = 0.0
    for some_ids, some_labels in zip(ids.chunk(parts), labels.chunk(parts), strict=False):
        total = total + token_loss(lm, some_ids, some_labels) / parts
    return total


class WholeBatchStep(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, ids, labels):
        return token_loss(self.lm, ids, labels)


class MicroBatchStep(WholeBatchStep):
    def forward(self, ids, labels):
        return accumulate_losses(self.lm, ids, labels, 4)


def case():
    torch.manual_seed(0)
    lm = nn.Sequential(
        nn.Embedding(80, 48),
        nn.Linear(48, 96),
        nn.GELU(),
        nn.Linear(96, 48),
        nn.LayerNorm(48),
        nn.Linear(48, 80),
    )
    ids, labels = torch.randint(80, (2, 8, 32))
    lengths = torch.tensor([32, 31, 28, 30, 25, 27, 32, 22])
    labels = labels.masked_fill(torch.arange(32) >= lengths[:, None], -100)
    ref, cand = WholeBatchStep(lm), MicroBatchStep(copy.deepcopy(lm))
    return {"reference": ref, "candidate": cand, "args": (ids, labels)}
