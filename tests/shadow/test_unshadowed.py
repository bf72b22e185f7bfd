"""What has no shadow is marked unshadowed, and goes on from its real values."""

import pytest
import torch

from closecall.types.trace import Watch
from tests.shadow.native import Program, gap, same_real, unshadowed_ops


def numpy_write(x):
    y = x / 3
    y.numpy()[0] += 1
    return y * 2


def numpy_round_trip(x):
    return torch.from_numpy((x / 3).numpy() + 1) * 2


def dlpack_round_trip(x):
    return torch.from_dlpack(x / 3) * 2


def write_through_integers(x):
    y = x / 3
    y.view(torch.int32).bitwise_xor_(1 << 22)
    return y * 2


def bit_cast(x):
    return ((x / 3).view(torch.int32) ^ (1 << 22)).view(torch.float32) * 2


def onednn_layout(x):
    return (x / 3).to_mkldnn().relu().to_dense()


def gamma_draw(x):
    return torch.distributions.Gamma(x.abs() + 1, 1.0).sample()


def packed_floats(x):
    return (x / 3).view(torch.float4_e2m1fn_x2)[1:].view(torch.float32) * 2


def sparse_rounding(x):
    return (x * 10).to_sparse().round().to_dense()


@pytest.mark.parametrize(
    ("function", "label"),
    [
        (numpy_write, "a NumPy round trip"),
        (numpy_round_trip, "a NumPy round trip"),
        (dlpack_round_trip, "a DLPack round trip"),
        (write_through_integers, "a bit cast"),
        (bit_cast, "a bit cast"),
        (onednn_layout, "aten.to_mkldnn"),
        (gamma_draw, "aten._standard_gamma"),
        (packed_floats, "aten.view"),
        (sparse_rounding, "aten.round"),
    ],
)
def test_is_marked_and_restarts(function, label):
    program = Program(function, (torch.randn(4, 6),))
    plain, pinned = program.run(), program.run(Watch.PINNED)
    assert label in unshadowed_ops(pinned)
    assert same_real(pinned, plain)
    assert gap(pinned, plain) < 1e-6


def test_reading_through_numpy_leaves_the_shadow_alone():
    def logged(x):
        y = x / 3
        y.numpy().sum()
        return y * 2

    program = Program(logged, (torch.randn(4, 6),))
    exact = program.run(Watch.EXACT)
    assert unshadowed_ops(exact) == []
    assert gap(exact, program.native()) == 0
