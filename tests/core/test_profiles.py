"""The quick path for large tensors must never clear what the full test would not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from closecall import compare
from closecall.judge import sizes
from closecall.judge.profiles import excess_bounds, profile


@given(
    seed=st.integers(0, 2**20),
    width=st.sampled_from([1, 3, 300, 20_000]),
    spike=st.sampled_from([0, 10, 1e3]),
    where=st.sampled_from([(0, 0), (0, slice(None)), (slice(None), 0)]),
    uneven=st.booleans(),
)
def test_the_ceiling_holds(seed, width, spike, where, uneven):
    torch.manual_seed(seed)
    shape = 70_000 // width + 1, width
    scale = torch.randn(shape[0], 1).exp() ** 2 if uneven else 1
    difference, noise = ((scale * torch.randn(shape)).abs().double() * 1e-7 for _ in range(2))
    difference[where] += spike * 1e-7
    overall, ceiling = excess_bounds(profile(difference), profile(noise))
    assert overall * (1 - 1e-9) <= sizes.excess(difference, noise, noise) <= ceiling * (1 + 1e-9)


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [
        (lambda x: x * (1 / 3), "rounding"),
        (lambda x: x / 3 + 1e-7 * (x == x.max()), "different"),
        (lambda x: torch.where(x == x.max(), (x / 3).bfloat16().float(), x / 3), "imprecise"),
    ],
)
def test_one_element_of_a_large_tensor(candidate, verdict):
    assert compare(lambda x: x / 3, candidate, torch.randn(1000, 300)).verdict == verdict
