"""Triton kernels without a GPU."""

from functools import partial

import pytest
import torch
from torch import nn

import closecall
from closecall.backends.torch.perturbations import perturb_inputs
from closecall.types.trace import InputPerturbation
from tests.kernels.triton_checks import KernelChecks, blamed, is_sharp, kernels, tl


class TestOnTheCpu(KernelChecks):
    pass


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_fused_reference_still_gives_the_faulty_line(dtype):
    x = torch.randn(8, 100).to(dtype)
    report = closecall.compare(nn.Softmax(-1), kernels.guarded_softmax, x)
    assert blamed(report) == ("different", "_guarded_softmax", "guard"), report


@pytest.fixture
def device(monkeypatch):
    """A stand-in for a GPU: whatever function is put in `device.run` does a launch's real work."""
    from triton.runtime.jit import JITFunction

    from closecall.shadow.triton import launches

    class Device:
        @staticmethod
        def run(source, target, *_):
            target.copy_(source.softmax(-1))

    monkeypatch.setattr(launches, "on_device", lambda *_: True)
    monkeypatch.setattr(launches, "_WORK", {})
    monkeypatch.setattr(JITFunction, "run", lambda _, *args, **__: Device.run(*args))
    return Device


def test_real_values_come_from_the_device(device):
    x = torch.randn(8, 100)
    assert is_sharp(report := closecall.compare(nn.Softmax(-1), kernels.softmax, x))
    assert report.verdict == "identical"
    device.run = lambda source, target, *_: target.copy_(source.softmax(-1) * 1.01)
    assert closecall.compare(nn.Softmax(-1), kernels.softmax, x).verdict == "different"


def test_exact_values_come_from_the_source_whatever_the_device_gives(device):
    report = closecall.compare(
        nn.Softmax(-1), partial(kernels.softmax, pad=-15.0), torch.randn(8, 100)
    )
    assert blamed(report)[:2] == ("different", "_softmax")


def test_a_faulty_launch_never_reaches_the_device(device):
    device.run = lambda *_: pytest.fail("it was launched")
    report = closecall.compare(
        nn.Softmax(-1), partial(kernels.softmax, stride=128), torch.randn(8, 100)
    )
    assert blamed(report) == ("different", "_softmax", "softmax load")


def test_a_launch_that_is_too_large_is_judged_by_its_results_and_says_so(device, monkeypatch):
    monkeypatch.setattr("closecall.shadow.triton.launches.MOST_WORK", 50)
    x = torch.randn(8, 100)
    report = closecall.compare(lambda x: x.log_softmax(-1).exp(), kernels.softmax, x)
    assert report.verdict == "rounding"
    limit = report.to_dict()["detection_limit"]
    assert limit > 1e-8
    first_line = str(report).splitlines()[0]
    assert "_softmax makes the call too large to interpret" in first_line
    assert "Same maths" not in first_line
    gain = 1 + 1.5 * limit
    device.run = lambda source, target, *_: target.copy_(source.double().softmax(-1) * gain)
    report = closecall.compare(lambda x: x.log_softmax(-1).exp(), kernels.softmax, x)
    assert (report.verdict, report.culprit.op) == ("different", "the Triton kernel _softmax")


def test_a_kernel_that_was_decorated_for_tritons_interpreter(monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    monkeypatch.setattr(kernels, "_softmax", InterpretedFunction(kernels._softmax.fn))
    x = torch.randn(4, 100).bfloat16()
    assert is_sharp(closecall.compare(nn.Softmax(-1), kernels.softmax, x))
    report = closecall.compare(nn.Softmax(-1), partial(kernels.softmax, stride=128), x)
    assert blamed(report) == ("different", "_softmax", "softmax load")


def test_triton_is_left_as_it_was_found():
    from triton.runtime.jit import JITFunction

    owners = tl, tl.core, tl.math, tl.standard, tl.tensor, tl.dtype, JITFunction, kernels
    before = [dict(vars(owner)) for owner in owners]
    closecall.compare(nn.Softmax(-1), partial(kernels.softmax, stride=128), torch.randn(4, 100))
    closecall.compare(nn.Softmax(-1), kernels.softmax, torch.randn(4, 100))
    for owner, names in zip(owners, before, strict=True):
        assert {
            name for name, value in vars(owner).items() if names.get(name) is not value
        } == set()


def test_what_cannot_run_without_a_gpu_is_an_error():
    with pytest.raises(closecall.Error, match="inline_asm"):
        closecall.compare(torch.tanh, partial(kernels.tanh, assembly=True), torch.randn(64))


def test_a_run_in_a_wider_dtype_keeps_strides_and_aliases():
    base = torch.randn(4, 10)
    tensors = base[:, 1:6], base[0].expand(3, 10)
    perturb_inputs(InputPerturbation(wider=True), tensors, [])
    assert [(t.dtype, t.stride()) for t in tensors] == [
        (torch.float64, (10, 1)),
        (torch.float64, (0, 1)),
    ]
    assert tensors[0].data_ptr() == tensors[1].data_ptr() + 8
    assert torch.equal(tensors[0], base[:, 1:6].double())
