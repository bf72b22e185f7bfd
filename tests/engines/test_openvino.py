"""OpenVINO models, converted and saved as its manual says."""

import copy
import sys

import pytest
import torch
from torch import nn

import closecall

pytestmark = pytest.mark.slow


@pytest.fixture
def saved(tmp_path, monkeypatch):
    # Without this package, OpenVINO sends nothing.
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    openvino = pytest.importorskip("openvino", reason="run: make runtimes")

    def save(model, x, **options):
        converted = openvino.convert_model(model, example_input=x)
        openvino.save_model(converted, tmp_path / "model.xml", **options)
        return tmp_path / "model.xml"

    return save


@pytest.fixture
def model():
    layers = nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 8, 3), nn.Flatten(), nn.Linear(512, 32)
    return nn.Sequential(*layers).eval()


X = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("half", [True, False])
def test_the_precision_is_read_from_the_file(saved, model, half):
    report = closecall.compare(model, saved(model, X, compress_to_fp16=half), X)
    assert report.verdict == "rounding", report
    assert sum(tensor.kind == "step" for tensor in report.tensors) >= 4


def test_a_fault_is_placed(saved, model):
    wrong = copy.deepcopy(model)
    wrong[2].weight.data *= 1.1
    report = closecall.compare(model, saved(wrong, X), X)
    assert (report.verdict, report.culprit.module) == ("different", "2"), report


def test_bad_use_is_an_error(saved, model):
    path = saved(model, X)
    with pytest.raises(closecall.Error, match="takes 1 tensor, not 2"):
        closecall.compare(lambda x, y: model(x), path, (X, X))
    path.with_suffix(".bin").unlink()
    with pytest.raises(closecall.Error, match="OpenVINO cannot load"):
        closecall.compare(model, path, X)
