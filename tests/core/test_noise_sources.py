"""A noise source is one file and one line. The architecture page quotes this one."""

import torch
from torch import nn

from closecall import compare
from closecall.judge import rulings
from tests.core.dither import DITHER


class Dithered(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain
        self.register_buffer("dither", 1e-7 * torch.randn(64))

    def forward(self, x):
        return self.gain * x.tanh() + self.dither


def test_a_new_source_explains_its_noise_and_nothing_else(monkeypatch):
    x = torch.randn(8, 64)
    assert compare(torch.tanh, Dithered(1), x).verdict == "different"
    monkeypatch.setattr(rulings, "NOISE_SOURCES", (DITHER, *rulings.NOISE_SOURCES))
    report = compare(torch.tanh, Dithered(1), x)
    assert report.verdict == "rounding"
    assert "dither was left out" in report.notes
    assert compare(torch.tanh, Dithered(1.001), x).verdict == "different"
