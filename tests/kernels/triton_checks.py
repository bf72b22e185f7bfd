"""Checks of Triton kernels that hold with a GPU and without one. A subclass names the device."""

import copy
import linecache
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import closecall

tl = pytest.importorskip("triton.language")

from tests.kernels import triton_kernels as kernels  # noqa: E402
from tests.kernels import triton_language as language  # noqa: E402

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def blamed(report):
    """The verdict, the kernel, and the comment at the end of the line."""
    assert report.culprit, report
    assert report.culprit.source, report
    file, _, number = report.culprit.source.rpartition(":")
    comment = linecache.getline(file, int(number)).partition("#")[2].strip()
    return report.verdict, report.culprit.op.partition("in the Triton kernel ")[2], comment


def is_sharp(report):
    return report.passed and "every op has a float64 shadow" in " ".join(str(report).split())


class Norm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.rand(48) + 0.5)

    def forward(self, x):
        return self.function(x, self.weight)


class KernelChecks:
    device = "cpu"

    def randn(self, *shape, dtype=torch.float32, grad=False):
        values = torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))
        return values.to(self.device, dtype).requires_grad_(grad)

    @DTYPES
    def test_a_sound_kernel_has_the_limit_of_torch_code(self, dtype):
        given = self.randn(6, 100, dtype=dtype, grad=True), self.randn(100, dtype=dtype, grad=True)
        report = closecall.compare(kernels.torch_rms_norm, kernels.rms_norm, given)
        assert is_sharp(report), report
        assert report.verdict == "identical" or report.to_dict()["detection_limit"] < 1e-12

    @pytest.mark.parametrize(
        ("fault", "line"), [({"eps": 1e-6}, "epsilon"), ({"gain": 1.0001}, "gain")], ids=str
    )
    def test_a_fault_far_below_the_noise_is_placed_on_its_line(self, fault, line):
        given = self.randn(6, 100, dtype=torch.bfloat16), self.randn(100, dtype=torch.bfloat16)
        report = closecall.compare(
            kernels.torch_rms_norm, partial(kernels.rms_norm, **fault), given
        )
        assert blamed(report) == ("different", "_norm", line), report

    def test_a_fault_in_a_backward_kernel(self):
        given = self.randn(6, 100, grad=True), self.randn(100, grad=True)
        faulty = partial(kernels.rms_norm, miscount=1)
        report = closecall.compare(kernels.torch_rms_norm, faulty, given)
        assert blamed(report)[:2] == ("different", "_norm_backward"), report
        assert report.culprit.phase == "backward"

    @pytest.mark.slow
    def test_a_wrong_epsilon_in_a_half_precision_model_is_placed_in_its_layer(self):
        torch.manual_seed(0)
        layers = [m for _ in range(2) for m in (Norm(kernels.torch_rms_norm), nn.Linear(48, 48))]
        model = nn.Sequential(*layers).to(self.device, torch.float16)
        port = copy.deepcopy(model)
        port[0].function, port[2].function = partial(kernels.rms_norm, eps=1e-6), kernels.rms_norm
        report = closecall.compare(model, port, self.randn(4, 48, dtype=torch.float16))
        assert blamed(report) == ("different", "_norm", "epsilon"), report
        assert (report.culprit.module, report.culprit.phase) == ("0", "forward")

    @pytest.mark.slow
    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    def test_a_half_precision_accumulator(self, dtype):
        given = self.randn(20, 1000, dtype=dtype), self.randn(1000, 30, dtype=dtype)
        report = closecall.compare(
            torch.mm, partial(kernels.product, accumulator=tl.float16), given
        )
        assert blamed(report) == ("imprecise", "_product", "accumulator"), report

    @DTYPES
    def test_a_sound_product(self, dtype):
        given = self.randn(40, 50, dtype=dtype), self.randn(50, 33, dtype=dtype)
        assert is_sharp(report := closecall.compare(torch.mm, kernels.product, given)), report

    def test_float64_through_a_float32_kernel_is_imprecise(self):
        x = self.randn(4, 100, dtype=torch.float64)
        report = closecall.compare(nn.Softmax(-1), kernels.softmax, x)
        assert blamed(report)[:2] == ("imprecise", "_softmax"), report

    def test_a_result_that_is_asked_for_in_float64(self):
        reference, x = partial(torch.softmax, dim=-1, dtype=torch.float64), self.randn(4, 100)
        report = closecall.compare(reference, lambda x: kernels.softmax(x.double()), x)
        assert blamed(report)[:2] == ("imprecise", "_softmax"), report
        assert "rounds to float32" in report.cause

    def test_an_ignored_stride_is_placed_on_the_load(self):
        x = self.randn(4, 128)[:, :100]
        assert is_sharp(closecall.compare(nn.Softmax(-1), kernels.softmax, x))
        report = closecall.compare(nn.Softmax(-1), partial(kernels.softmax, stride=100), x)
        assert blamed(report) == ("different", "_softmax", "softmax load"), report

    @pytest.mark.parametrize("fault", [{"pad": 0.0}, {"pad": -15.0}, {"skipped_rows": 1}], ids=str)
    def test_wrong_padding_and_a_row_that_is_never_written(self, fault):
        x = self.randn(4, 100, dtype=torch.bfloat16)
        report = closecall.compare(nn.Softmax(-1), partial(kernels.softmax, **fault), x)
        assert blamed(report)[:2] == ("different", "_softmax"), report
        assert any("mask of a load left out" in note for note in report.notes) == ("pad" in fault)

    def test_a_backward_that_ignores_its_incoming_gradient(self):
        def judged(scaled):
            candidate = lambda x: kernels.SquaredNorm.apply(x, scaled)  # noqa: E731
            return closecall.compare(
                lambda x: x.square().sum(), candidate, self.randn(64, grad=True)
            )

        assert is_sharp(report := judged(True)), report
        culprit = judged(False).culprit
        assert (culprit.phase, culprit.function) == ("backward", "SquaredNorm.backward")
        assert "ignores the incoming" in culprit.op

    def test_a_tuned_kernel_that_writes_to_its_input(self):
        def swish_(x, slope=1.0):
            return kernels.swish(x, slope, out=x)

        x, reference = self.randn(1000), nn.SiLU(inplace=True)
        assert is_sharp(report := closecall.compare(reference, swish_, x)), report
        report = closecall.compare(reference, partial(swish_, slope=1.00001), x)
        assert blamed(report) == ("different", "_swish", "slope"), report

    def test_a_store_out_of_bounds_is_stopped_even_if_the_side_catches_that(self):
        def guarded(x):
            try:
                return kernels.swish(x, masked=False)
            except Exception:
                return F.silu(x)

        # The autotuner has seen this size, so on a GPU it does not time the faulty kernel.
        x = self.randn(1000)
        assert closecall.compare(F.silu, kernels.swish, x).passed
        report = closecall.compare(F.silu, guarded, x)
        assert blamed(report) == ("different", "_swish", "swish store"), report
        assert "writes out of bounds: offset 1,000 from target" in report.to_dict()["cause"]
        assert closecall.compare(guarded, F.silu, x).verdict == "inconclusive"

    def test_a_load_out_of_bounds(self):
        faulty = partial(kernels.softmax, stride=128)
        report = closecall.compare(nn.Softmax(-1), faulty, self.randn(4, 100))
        assert blamed(report) == ("different", "_softmax", "softmax load"), report
        assert "reads out of bounds" in report.to_dict()["cause"]

    @pytest.mark.parametrize(
        ("how", "line", "cause"),
        [
            ("plain", "plain add", "another of its programs writes"),
            ("zeroed by the first", "atomic add", "another of its programs overwrites"),
            ("unwritten", "atomic add", "nothing has written"),
        ],
    )
    def test_races_and_unwritten_memory(self, how, line, cause):
        faulty = partial(kernels.column_sums, how=how)
        report = closecall.compare(lambda x: x.sum(0), faulty, self.randn(8, 64))
        assert blamed(report) == ("different", "_column_sums", line), report
        assert cause in report.to_dict()["cause"]

    @pytest.mark.slow
    @pytest.mark.parametrize("what", language.MEANINGS)
    def test_the_language(self, what):
        x = self.randn(language.SIDE, language.SIDE)
        report = closecall.compare(language.MEANINGS[what], partial(language.run, what), x)
        assert is_sharp(report), report

    def test_atomics_and_libdevice(self):
        x = self.randn(8, 64)
        assert is_sharp(report := closecall.compare(lambda x: x.sum(0), kernels.column_sums, x)), (
            report
        )
        assert is_sharp(report := closecall.compare(torch.tanh, kernels.tanh, x)), report
