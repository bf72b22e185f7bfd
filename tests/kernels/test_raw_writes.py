"""A kernel that writes through a pointer to memory which no op has touched yet."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import closecall


def formula(x):
    return (x.sin() * 3).exp() / (1 + x * x)


def kernel(x, out, gain):
    assert x.dtype is out.dtype is torch.float32
    source, target = (
        np.frombuffer((ctypes.c_float * t.numel()).from_address(t.data_ptr()), np.float32)
        for t in (x, out)
    )
    target[:] = np.exp(np.sin(source) * 3) / (1 + source * source) * np.float32(gain)


class IntoBuffer(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.out = gain, torch.zeros(64, 64)

    def forward(self, x):
        kernel(x, self.out, self.gain)
        return self.out.clone()


def into_input(gain):
    def function(x):
        kernel(x, x, gain)
        return x

    return lambda x: x.copy_(formula(x)), function


@pytest.mark.parametrize("sides", [into_input, lambda gain: (formula, IntoBuffer(gain))])
@pytest.mark.parametrize(("gain", "verdict"), [(1, "rounding"), (1.001, "different")])
def test_it_is_judged_as_code_without_a_shadow(sides, gain, verdict):
    report = closecall.compare(*sides(gain), torch.randn(64, 64))
    assert report.verdict == verdict, report
    assert "no float64 shadow for a write through a raw pointer" in str(report.to_dict()["checked"])
