"""A model with tied input and output embeddings against a copy loaded by assignment, which gives
each name its own parameter. Outputs agree; the embedding's gradient lacks the head's part."""

import torch
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/188346"
VERDICT = "different"
WHERE = ["embed.weight", "head.weight"]
PHASE = "backward"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, 32)
        self.mixer = nn.GRU(32, 32, num_layers=2, batch_first=True)
        self.norm = nn.LayerNorm(32)
        self.head = nn.Linear(32, 64, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.mixer(self.embed(ids))[0]))


def case():
    torch.manual_seed(0)
    ref, cand = Model(), Model()
    saved = {name: value.clone() for name, value in ref.state_dict().items()}
    cand.load_state_dict(saved, assign=True)
    return {"reference": ref, "candidate": cand, "args": (torch.randint(64, (3, 10)),)}
