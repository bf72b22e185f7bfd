"""A real pretrained model, with no tolerance given anywhere."""

import pytest

import closecall
from examples.distilgpt2_attention import case

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_eager_against_sdpa_is_rounding(dtype):
    report = closecall.compare(**case(dtype=dtype))
    assert report.verdict == "rounding", report
    assert "76 gradients" in str(report)


@pytest.mark.parametrize(
    ("dtype", "fault", "module", "phase"),
    [
        ("bfloat16", "eps", "transformer.h.2.ln_1", "forward"),
        ("float32", "gelu", "transformer.h.3.mlp.act", "forward"),
        ("float32", "backward", "transformer.h.4.ln_2", "backward"),
    ],
)
def test_a_fault_on_top_is_named(dtype, fault, module, phase):
    report = closecall.compare(**case(fault, dtype))
    assert report.verdict == "different", report
    assert (report.culprit.module, report.culprit.phase) == (module, phase)
    assert (report.culprit.function == "ForgetfulNorm.backward") == (fault == "backward")
