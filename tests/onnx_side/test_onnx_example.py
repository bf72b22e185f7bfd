import pytest

import closecall

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def case():
    from examples import distilgpt2_onnx

    return distilgpt2_onnx.case


def test_distilgpt2_and_its_export_differ_by_rounding(case):
    report = closecall.compare(**case())
    assert report.verdict == "rounding"
    assert "every op has a float64 shadow" in report.to_dict()["checked"]
    assert "only above its noise" in report.to_dict()["checked"][-1]


def test_one_changed_epsilon_is_placed(case):
    report = closecall.compare(**case(fault=True))
    assert report.verdict == "different"
    assert (report.culprit.module, report.culprit.op) == ("h.3.ln_2", "onnx.LayerNormalization")
