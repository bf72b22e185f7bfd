"""Float32 convolutions against the same weights applied to unfolded patches with a matrix product.
Each output adds the same terms in another order."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/47990"
VERDICT = "rounding"
WHERE = []
PHASE = None


class PatchConv(nn.Conv2d):
    def forward(self, x):
        patches = F.unfold(x, self.kernel_size, padding=self.padding)
        y = self.weight.flatten(1) @ patches
        return y.unflatten(-1, x.shape[-2:])


def build(conv):
    return nn.Sequential(
        conv(3, 16, 5, padding=2, bias=False),
        nn.GELU(),
        conv(16, 32, 3, padding=1, bias=False),
        nn.GELU(),
        conv(32, 24, 3, padding=1, bias=False),
    )


def case():
    torch.manual_seed(0)
    ref, cand = build(nn.Conv2d), build(PatchConv)
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(2, 3, 12, 12, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
