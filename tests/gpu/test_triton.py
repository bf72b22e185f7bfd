"""Triton kernels whose real values come from a GPU, and whose exact ones from the interpreter."""

from functools import partial

import pytest
import torch
from torch import nn

import closecall
from tests.gpu.models import GPU
from tests.kernels.triton_checks import KernelChecks, blamed, is_sharp, kernels


class TestOnTheGpu(KernelChecks):
    device = GPU

    def test_the_default_product_of_triton_is_imprecise(self):
        given = self.randn(64, 64), self.randn(64, 32)
        report = closecall.compare(torch.mm, partial(kernels.product, precision="tf32"), given)
        assert blamed(report) == ("imprecise", "_product", "accumulator"), report
        assert "TF32" in str(report)

    def test_the_interpreter_gets_the_configuration_that_the_autotuner_chose(self, monkeypatch):
        from closecall.shadow.triton.interpretation import Interpretation

        blocks, run = set(), Interpretation.run

        def noting(launch):
            blocks.add(launch.call.parameters["BLOCK"])
            run(launch)

        monkeypatch.setattr(Interpretation, "run", noting)
        assert is_sharp(report := closecall.compare(nn.SiLU(), kernels.swish, self.randn(5000))), (
            report
        )
        assert blocks == {kernels._swish.best_config.kwargs["BLOCK"]}

    def test_a_kernel_still_compiles_after_one_was_interpreted(self):
        assert closecall.compare(nn.Softmax(-1), kernels.softmax, self.randn(4, 100)).passed
        x = self.randn(4, 3000, dtype=torch.float16)
        torch.testing.assert_close(kernels.softmax(x), x.softmax(-1))

    def test_assembly_is_judged_by_its_results(self):
        x, with_assembly = self.randn(1024), partial(kernels.tanh, assembly=True)
        report = closecall.compare(torch.tanh, with_assembly, x)
        assert report.passed, report
        assert "only its results were judged" in " ".join(str(report).split())
        assert closecall.compare(torch.erf, with_assembly, x).verdict == "different"

    @pytest.mark.slow
    def test_a_launch_that_is_too_large_is_judged_by_its_results(self):
        x = self.randn(100_000, 100)
        report = closecall.compare(nn.Softmax(-1), kernels.softmax, x)
        assert report.passed, report
        assert "too large to interpret" in " ".join(str(report).split())
        report = closecall.compare(nn.Softmax(-1), partial(kernels.softmax, pad=0.0), x)
        assert (report.verdict, report.culprit.op) == ("different", "the Triton kernel _softmax")
