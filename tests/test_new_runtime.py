"""A new runtime is one short file and one line in the registry."""

import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import closecall
from closecall.backends import registry
from closecall.backends.bridge import Runtime
from closecall.backends.job import Job
from closecall.backends.runtime_side import RuntimeSide
from closecall.types.errors import SideError
from closecall.types.trace import Capability, InputPerturbation, RunRequest
from tests.toy_runtime import FILE_KIND, Toy, try_open


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    module = types.SimpleNamespace(FILE_KIND=FILE_KIND, try_open=try_open)
    monkeypatch.setitem(sys.modules, "closecall.backends.toy", module)
    monkeypatch.setattr(registry, "BACKENDS", ("toy", *registry.BACKENDS))


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh())


def saved(folder, matrix):
    np.savetxt(folder / "model.toy", matrix.detach().numpy())
    return folder / "model.toy"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.001, "different")])
def test_forward_is_enough(tmp_path, model, factor, verdict):
    path = saved(tmp_path, model[0].weight * factor)
    report = closecall.compare(model, path, torch.randn(32, 16))
    assert report.verdict == verdict
    assert "no float64 shadow for Toy" in str(report.to_dict()["checked"])


def test_capabilities_follow_from_the_methods(tmp_path, model):
    class Differentiable(Toy):
        def backward(self, inputs, cotangents):
            return [None]

    path = saved(tmp_path, model[0].weight)
    assert Toy(path).capabilities == Capability.RERUNS
    assert Differentiable(path).capabilities == Capability.RERUNS | Capability.GRADIENTS


def test_a_runtime_that_keeps_its_weights_refuses_others(tmp_path, model):
    runtime = Toy(saved(tmp_path, model[0].weight))
    runtime.parameters = {"0.weight": torch.tensor(runtime.matrix)}
    side = RuntimeSide("candidate", runtime, Job(args=(torch.randn(4, 16),), kwargs={}))
    assert side.run(RunRequest()).state.tensors.keys() == {"0.weight"}
    with pytest.raises(SideError, match="other weights"):
        side.run(RunRequest(input_perturbation=InputPerturbation(integers=True, weights=True)))
    assert side.run(RunRequest(input_perturbation=InputPerturbation(jitter=1, weights=True)))


def test_a_refused_run_is_no_evidence_of_a_fault(monkeypatch):
    """The error is small and steady, and only a run on whole numbers could tell why."""
    layer, x = nn.Linear(16, 16, bias=False), torch.randn(64, 16)

    class Biased(Runtime):
        def __init__(self):
            self.parameters = {"weight": layer.weight.detach().clone()}
            self.matrix = layer.weight.detach().double()

        def forward(self, inputs):
            return [(inputs[0].double() @ self.matrix.T * (1 + 1e-6)).float()]

    def opened(role, given, job, stack):
        return RuntimeSide(role, given, job) if isinstance(given, Biased) else None

    monkeypatch.setattr(sys.modules["closecall.backends.toy"], "try_open", opened)
    assert closecall.compare(layer, Biased(), x).verdict == "inconclusive"


def test_an_unknown_file_gets_the_list_of_kinds(tmp_path, model):
    (tmp_path / "model.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    with pytest.raises(closecall.Error, match=r"no kind of file.*toy \(\.toy\).*ONNX \(\.onnx\)"):
        closecall.compare(model, tmp_path / "model.tflite", torch.randn(4, 16))
