"""Kernels with no float64 form: each shadow must lie within rounding of the real kernel."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import closecall
from closecall.types.trace import Watch
from tests.distributed import rank_targets
from tests.gpu.models import GPU, randn
from tests.shadow.native import Program, gap, unshadowed_ops

aten, FP8 = torch.ops.aten, torch.float8_e4m3fn
# A few roundings of float16 and of bfloat16. A wrong mask or scale is off by far more.
HALF, BFLOAT = 3e-3, 2e-2


def assert_shadow_is_near(function, operands, kernel, tolerance):
    program = Program(function, tuple(operands))
    plain, pinned = program.run(), program.run(Watch.PINNED)
    assert any(kernel in node.op for node in pinned.nodes), {node.op for node in pinned.nodes}
    assert unshadowed_ops(pinned) == []
    assert 0 < gap(pinned, plain) < tolerance


def starts(*values):
    return torch.tensor(values, dtype=torch.int32, device=GPU)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 5)])
def test_flash_attention_forward(packed, causal, window):
    shapes = (
        [(48, 4, 64), *[(64, 2, 64)] * 2] if packed else [(2, 29, 4, 64), *[(2, 37, 2, 64)] * 2]
    )
    cuts = (starts(0, 19, 48), starts(0, 27, 64)) if packed else (None, None)

    def attend(*operands):
        limits = {"window_size_left": window, "window_size_right": window}
        settings = *cuts, 29, 37, 0.0, causal, False
        return aten._flash_attention_forward(*operands, *settings, **limits)[0]

    operands = (randn(*shape, dtype=torch.float16) for shape in shapes)
    assert_shadow_is_near(attend, operands, "_flash_attention_backward", HALF)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mask", [0, 1, 2])
def test_efficient_attention_forward(packed, mask):
    batch, queries, keys = (1, 48, 64) if packed else (2, 29, 37)
    cuts = (starts(0, 19, 48), starts(0, 27, 64), 29, 37) if packed else (None,) * 4

    def attend(*operands):
        return aten._efficient_attention_forward(*operands, None, *cuts, 0.0, mask, True)[0]

    operands = (randn(batch, n, 4, 64, dtype=torch.float16) for n in (queries, keys, keys))
    assert_shadow_is_near(attend, operands, "_efficient_attention_backward", HALF)


def test_a_causal_mask_from_the_lower_right():
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, causal_lower_right(19, 37))

    operands = (randn(2, 4, n, 64) for n in (19, 37, 37))
    assert_shadow_is_near(attend, operands, "_efficient_attention_forward", HALF)


def test_flex_attention_with_its_backward():
    blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device=GPU)

    def attend(*operands):
        return flex_attention(*operands, lambda s, b, h, i, j: s + (j - i) / 30, blocks)

    operands = (randn(2, 4, 128, 64, dtype=torch.float16) for _ in range(3))
    assert_shadow_is_near(attend, operands, "bmm", HALF)


def needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these forms of scaling need compute capability 9.0")


def scale(*shape):
    return torch.rand(shape, device=GPU) + 0.5


@pytest.mark.parametrize("form", ["tensor", "row", "block", "recipe"])
def test_a_scaled_product(form):
    needs_hopper()
    scales = {
        "tensor": (scale(), scale()),
        "block": (scale(4, 256).T, scale(4, 256)),
    }.get(form, (scale(256, 1), scale(1, 256)))

    def product(left, right):
        left, right = left.to(FP8), right.to(FP8).T
        if form == "recipe":
            rows = F.ScalingType.RowWise
            return F.scaled_mm(left, right, scales[0], rows, scales[1], rows)
        return torch._scaled_mm(left, right, *scales, out_dtype=torch.bfloat16)

    operands = (randn(256, 512).detach() for _ in range(2))
    assert_shadow_is_near(product, operands, "_scaled_mm", BFLOAT)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_grouped_product(scaled):
    needs_hopper()
    ends, scales = starts(16, 64), (scale(64), scale(2, 32))

    def product(left, right):
        if not scaled:
            return torch._grouped_mm(left, right.mT, ends).sin()
        left, right = left.detach().to(FP8), right.detach().to(FP8).mT
        return torch._scaled_grouped_mm(left, right, *scales, ends, out_dtype=torch.bfloat16)

    operands = randn(64, 64, dtype=torch.bfloat16), randn(2, 32, 64, dtype=torch.bfloat16)
    small = [(operand.detach() / 4).requires_grad_() for operand in operands]
    assert_shadow_is_near(product, small, "grouped_mm", BFLOAT)


def test_batched_sends_under_nccl():
    """With one GPU the rank sends to itself, which NCCL allows within a batch."""
    count = min(torch.cuda.device_count(), 2)
    ranks = closecall.Distributed(f"{rank_targets.__file__}:ring_on_gpus", world_size=count)
    report = closecall.compare(torch.clone, ranks, torch.randn(64))
    assert report.verdict == "rounding"
    assert report.to_dict()["detection_limit"] < 1e-11
