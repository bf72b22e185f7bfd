"""A bfloat16 token table read by a one-hot product against nn.Embedding, with thousands of repeats
per token. The outputs are equal, but the CPU embedding backward adds the repeats up in
bfloat16."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/apache/mxnet/issues/17703"
VERDICT = "imprecise"
WHERE = ["table", "embedding"]
PHASE = "backward"
LIVE = True


class OneHotTable(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight.detach().clone())

    def forward(self, tokens):
        return F.one_hot(tokens, len(self.weight)).to(self.weight.dtype) @ self.weight


def case():
    torch.manual_seed(0)
    cand = nn.Sequential(
        OrderedDict(
            table=nn.Embedding(4, 16),
            act=nn.Tanh(),
            head=nn.Linear(16, 8, bias=False),
        )
    ).bfloat16()
    ref = copy.deepcopy(cand)
    ref.table = OneHotTable(cand.table.weight)
    return {"reference": ref, "candidate": cand, "args": (torch.randint(4, (64, 2048)),)}
