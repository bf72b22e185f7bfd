"""The same model on one thread and on two. Whole-tensor sums are split between the threads, so the
partial sums round differently."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/88718"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Net(nn.Module):
    def __init__(self, threads):
        super().__init__()
        self.threads = threads
        self.embed = nn.Linear(56, 200)
        self.hidden = nn.Linear(200, 200)
        self.head = nn.Linear(200, 12)

    def forward(self, x):
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            for layer in (self.embed, self.hidden):
                x = F.softplus(layer(x))
                x = x - x.mean()
                x = x / x.square().mean().sqrt()
            return self.head(x)
        finally:
            torch.set_num_threads(before)


def case():
    torch.manual_seed(0)
    ref, cand = Net(1), Net(2)
    cand.load_state_dict(ref.state_dict())
    return {"reference": ref, "candidate": cand, "args": (torch.randn(701, 56),)}
