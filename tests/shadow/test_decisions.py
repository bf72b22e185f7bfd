"""Every op that jumps is counted, and the pinned shadow lands where the real run did."""

import pytest
import torch
import torch.nn.functional as F

from closecall.types.trace import Watch
from tests.shadow.native import TOLERANCE, Program, gap, unshadowed_ops


def in_place(op):
    def function(tensor):
        op([tensor])
        return tensor

    return function


def nearest_pixel(below):
    grid = below.reshape(1, 1, -1, 1).expand(-1, -1, -1, 2)
    return F.grid_sample(torch.arange(16.0).view(1, 1, 4, 4), grid, "nearest", align_corners=False)


# Each is given a value that is zero in float32 and just below zero in exact arithmetic.
JUMPS = {
    "floor": torch.floor,
    "floor_": torch.Tensor.floor_,
    "_foreach_floor": lambda t: torch._foreach_floor([t]),
    "_foreach_floor_": in_place(torch._foreach_floor_),
    "_foreach_sign_": in_place(torch._foreach_sign_),
    "_foreach_frac_": lambda t: in_place(torch._foreach_frac_)(t + 1),
    "remainder_": lambda t: t.remainder_(2),
    "floor division": lambda t: t.div_(2, rounding_mode="floor"),
    "comparison": lambda t: (t >= 0) * 2.0,
    "ge_": lambda t: t.ge_(0),
    "cast": lambda t: (t + 1).long() * 2.0,
    "threshold": lambda t: F.threshold(-t, 0, 5.0),
    "relu backward": lambda t: torch.ops.aten.threshold_backward(torch.ones(2), -t, 0),
    "threshold_": lambda t: F.threshold_(-t, 0, 5.0),
    "copysign": lambda t: torch.ones(2).copysign(t),
    "copysign_": lambda t: torch.ones(2).copysign_(t),
    "atan2": lambda t: t.atan2(-torch.ones(2)),
    "angle": torch.angle,
    "frexp": lambda t: (t + 1).frexp().mantissa,
    "histogram": lambda t: t.histogram(2, range=(-1, 1)).hist,
    "nearest pixel": nearest_pixel,
}


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_counted_and_pinned(name):
    program = Program(lambda x: JUMPS[name](x - 1e-9 - 1), (torch.ones(2),))
    plain, pinned, exact = program.run(), program.run(Watch.PINNED), program.run(Watch.EXACT)
    assert unshadowed_ops(pinned) == unshadowed_ops(exact) == []
    assert pinned.decides
    assert pinned.flips > 0
    assert gap(pinned, plain) < 1e-6
    assert gap(exact, plain) > 0.1
    assert gap(exact, program.native()) < TOLERANCE


def test_a_smooth_stretch_of_a_jumping_op_is_not_pinned():
    program = Program(lambda x: (x / 3).atan2(x.exp()), (torch.randn(500),))
    pinned = program.run(Watch.PINNED)
    assert pinned.flips == 0
    assert gap(pinned, program.native()) < TOLERANCE


@pytest.mark.parametrize(
    "factor",
    [torch.linalg.svd, lambda x: torch.linalg.eigh(x @ x.mT), torch.linalg.qr],
)
def test_vectors_of_arbitrary_sign_take_the_real_sign(factor):
    x = torch.randn(40, 30, 30, generator=torch.Generator().manual_seed(0))
    program = Program(factor, (x,))
    assert gap(program.run(Watch.PINNED), program.run()) < 1e-3
