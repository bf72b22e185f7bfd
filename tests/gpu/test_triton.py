"""Real Triton kernels, which write through pointers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import closecall
from tests.core.models import Apply, mlp
from tests.gpu.models import GPU, place, randn

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture
def kernels():
    pytest.importorskip("triton")
    from tests.gpu import triton_kernels

    return triton_kernels


def compare(*arguments):
    return closecall.compare(*arguments, backward=False)


@DTYPES
def test_a_sound_kernel_passes(kernels, dtype):
    report = compare(nn.Softmax(-1), kernels.softmax, randn(64, 100, dtype=dtype))
    assert report.passed, report


@DTYPES
@pytest.mark.parametrize("fault", [{"pad": 0.0}, {"pad": -5.0}, {"skipped_rows": 1}], ids=str)
def test_wrong_padding_and_a_row_that_is_never_written(kernels, dtype, fault):
    report = compare(nn.Softmax(-1), partial(kernels.softmax, **fault), randn(64, 100, dtype=dtype))
    assert report.verdict == "different", report
    assert "triton_kernels.py" in report.culprit.source
    assert report.culprit.op == "the Triton kernel _softmax"


def test_the_default_product_of_triton_is_imprecise(kernels):
    operands = randn(64, 64), randn(64, 64)
    assert compare(torch.mm, partial(kernels.product, precision="ieee"), operands).passed
    report = compare(torch.mm, partial(kernels.product, precision="tf32"), operands)
    assert report.verdict == "imprecise", report


@DTYPES
def test_a_tuned_kernel_inside_a_model(kernels, dtype):
    model = mlp(dtype, nn.SiLU(), width=128).to(GPU)
    port, x = copy.deepcopy(model), randn(64, 16, dtype=dtype)
    port.act = Apply(kernels.swish)
    report = compare(model, port, x)
    assert report.passed, report
    port.act = Apply(partial(kernels.swish, slope=1.002))
    assert place(compare(model, port, x)) == ("different", "act", "forward")


def test_a_kernel_that_writes_to_its_input(kernels):
    def swish_(x, slope=1.0):
        return kernels.swish(x, slope, out=x)

    x = randn(64, 100).detach()
    assert compare(nn.SiLU(inplace=True), swish_, x).passed
    assert compare(nn.SiLU(inplace=True), partial(swish_, slope=1.002), x).verdict == "different"
