"""`shrink` through a Triton kernel."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import closecall
from tests.kernels.triton_checks import kernels


@pytest.mark.slow
def test_a_backward_kernel_goes_into_the_script_and_mending_it_there_helps(tmp_path):
    torch.manual_seed(0)
    given = torch.randn(2, 8, requires_grad=True), torch.randn(8)
    faulty = partial(kernels.rms_norm, miscount=1)
    reproducer = closecall.shrink(kernels.torch_rms_norm, faulty, given)
    assert reproducer.verified, reproducer
    script = reproducer.save(tmp_path / "bug.py")[0]
    text = script.read_text()
    assert "def _norm_backward(" in text
    assert "import closecall" not in text
    script.write_text(text.replace("count=7", "count=8"))
    subprocess.run([sys.executable, script], check=True)
