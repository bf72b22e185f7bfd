"""The same convolution and max pool with oneDNN off and on, on a nearly flat image. These are tie
flips: the outputs agree to the last digits, but in some windows the two largest values are within
rounding, so gradient goes to another pixel."""

import torch
from torch import nn

SOURCE = "https://github.com/tensorflow/tensorflow/issues/107543"
VERDICT = "rounding"
WHERE = []
PHASE = None
LIVE = False


class Net(nn.Module):
    def __init__(self, onednn):
        super().__init__()
        self.onednn = onednn
        self.stem = nn.Conv2d(8, 16, 3)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Conv2d(16, 8, 1)

    def forward(self, x):
        before = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = self.onednn
        try:
            return self.head(self.pool(self.stem(x)))
        finally:
            torch.backends.mkldnn.enabled = before


def case():
    torch.manual_seed(0)
    ref, cand = Net(False), Net(True)
    cand.load_state_dict(ref.state_dict())
    x = (100 + 0.02 * torch.randn(4, 8, 34, 34)).requires_grad_()
    return {"reference": ref, "candidate": cand, "args": (x,)}
