"""The quick path for large tensors must never clear what the full test would not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from closecall import compare
from closecall.measure import sizes
from closecall.measure.profiles import excess_bounds, profile, rows_apart


def second_look(difference, noise):
    def in_rows(rows):
        return tuple(rows_apart(t, torch.zeros_like(t), rows) for t in (difference, noise))

    return excess_bounds(profile(difference), profile(noise), in_rows)[1]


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
    closer = second_look(difference, noise)
    assert overall * (1 - 1e-9) <= sizes.excess(difference, noise, noise) <= closer * (1 + 1e-9)
    assert closer <= ceiling * (1 + 1e-9)


def test_a_second_look_clears_a_peak_that_the_noise_shares():
    difference, noise = (torch.rand(300, 4000).double() for _ in range(2))
    difference[7, 9] = noise[7, 9] = 1e3
    assert excess_bounds(profile(difference), profile(noise))[1] > 10
    assert second_look(difference, noise) < 2
    difference[7, 10] = 1e3
    assert second_look(difference, noise) > 10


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
