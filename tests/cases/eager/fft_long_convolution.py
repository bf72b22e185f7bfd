"""Gated causal convolutions with long float32 filters, computed directly and through the FFT. The
two routes share no intermediate value but are the same linear map."""

import torch
import torch.nn.functional as F
from torch import nn

SOURCE = "https://github.com/pytorch/pytorch/issues/52983"
VERDICT = "rounding"
WHERE = []
PHASE = None


class LongConv(nn.Module):
    def __init__(self, spectral):
        super().__init__()
        self.spectral = spectral
        self.taps = nn.Parameter(0.2 * torch.randn(16, 128) * 0.99 ** torch.arange(128))

    def forward(self, x):
        n = x.shape[-1]
        if self.spectral:
            product = torch.fft.rfft(x, 2 * n) * torch.fft.rfft(self.taps, 2 * n)
            return torch.fft.irfft(product, 2 * n)[..., :n]
        return F.conv1d(F.pad(x, (127, 0)), self.taps.flip(-1)[:, None], groups=16)


class Block(nn.Module):
    def __init__(self, spectral):
        super().__init__()
        self.norm, self.split, self.out = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(16, 16)
        self.mix = LongConv(spectral)

    def forward(self, x):
        value, gate = self.split(self.norm(x)).chunk(2, -1)
        return x + self.out(self.mix(value.mT).mT * gate.sigmoid())


def case():
    torch.manual_seed(0)
    ref, cand = (nn.Sequential(*(Block(flag) for _ in range(3))) for flag in (False, True))
    cand.load_state_dict(ref.state_dict())
    x = torch.randn(2, 128, 16, requires_grad=True)
    return {"reference": ref, "candidate": cand, "args": (x,)}
