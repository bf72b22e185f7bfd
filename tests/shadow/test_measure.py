import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from closecall.measure.fingerprints import hash_values, measure
from closecall.shadow.backlog import Backlog

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@given(
    st.lists(st.integers(1, 17), min_size=0, max_size=3),
    st.sampled_from(DTYPES),
    st.booleans(),
    st.integers(0, 99),
)
def test_values_measured_together_or_alone_come_out_alike(shape, dtype, turned, seed):
    exact = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    exact = exact.permute(*reversed(range(exact.ndim))) if turned and shape else exact
    real = exact.to(dtype)
    backlog, nodes = Backlog(), [SimpleNamespace() for _ in range(3)]
    for node, factor in zip(nodes, (1e9, 1, 3), strict=True):
        backlog.add(node, real * factor, exact * factor)
    backlog.settle()
    assert nodes[0].fingerprint == pytest.approx(measure(real * 1e9, exact * 1e9).fingerprint)
    few, blocks = nodes[1], measure(real, exact)
    assert (few.bits, few.sample) == (blocks.bits, blocks.sample)
    assert few.bits == hash_values(real)
    assert (*few.fingerprint, few.ordering, few.error) == pytest.approx(
        (*blocks.fingerprint, blocks.ordering, blocks.error), rel=1e-12, abs=1e-12
    )


@pytest.mark.parametrize("length", [50, 200_000])
def test_masks_are_counted_and_left_out_of_the_sums(length):
    exact = torch.randn(length, dtype=torch.float64)
    ordinary = exact[:-3].clone()
    exact[-3:] = torch.tensor([-1e9, -math.inf, math.nan])
    found = measure(exact.float(), exact)
    sums = ordinary.sum().item(), ordinary.abs().sum().item(), ordinary.square().sum().item()
    assert found.fingerprint == pytest.approx((length, *sums, 3))
    assert found.error == pytest.approx((ordinary.float() - ordinary).square().mean().sqrt().item())
    assert found.bits == sum(map(hash_values, exact.float().split(length // 3))) % 2**64


@pytest.mark.parametrize("length", [50, 200_000])
def test_a_measured_tensor_can_still_grow(length):
    real, exact = torch.ones(length), torch.ones(length, dtype=torch.float64)
    Backlog().add(SimpleNamespace(), real, exact)
    assert len(real.resize_(2 * length)) == len(exact.resize_(2 * length))
