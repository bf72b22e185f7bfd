"""Torch sides in a worker. Each pays for an import of torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import closecall
from tests.process.torch_targets import Batch, network, reads_layout

TARGETS = Path(__file__).with_name("torch_targets.py")
# A worker that imported this module would draw others.
LABELS = torch.rand(16, 4)


def distance_to_labels(output):
    return (output - LABELS).square().mean()


def without_simd(eps, **options):
    torch.manual_seed(0)
    model = network()
    worker = closecall.Process(
        f"{TARGETS}:network",
        options={"state": model.state_dict(), "eps": eps},
        env={"ATEN_CPU_CAPABILITY": "default"},
    )
    return closecall.compare(model, worker, torch.randn(16, 24, requires_grad=True), **options)


def test_other_cpu_kernels_are_rounding():
    report = without_simd(1e-5)
    simd = torch.backends.cpu.get_cpu_capability() != "DEFAULT"
    assert report.verdict == ("rounding" if simd else "identical"), report


@pytest.mark.slow
def test_one_eps_under_other_cpu_kernels_is_placed():
    report = without_simd(1.1e-5)
    assert (report.verdict, report.culprit.module) == ("different", "3")
    assert "eps" in report.to_dict()["cause"]


@pytest.mark.slow
def test_loss_and_select_travel_with_their_globals():
    columns = torch.tensor([0, 2, 5, 7])
    report = without_simd(1e-5, select=lambda output: output[:, columns], loss=distance_to_labels)
    assert report.passed, report
    assert "loss" in [tensor["name"] for tensor in report.to_dict()["tensors"]]


@pytest.mark.slow
def test_inputs_keep_their_layout_aliasing_and_place_in_autograd():
    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    gain = torch.ones(4, dtype=torch.bfloat16, requires_grad=True) * 3
    worker = closecall.Process(f"{TARGETS}:reads_layout")
    report = closecall.compare(reads_layout(), worker, Batch(image, image[1, 1:]), {"gain": gain})
    assert report.verdict == "identical", report


@pytest.mark.slow
def test_an_exception_there_names_the_side_and_the_line():
    worker = closecall.Process(f"{TARGETS}:reads_layout")
    with pytest.raises(closecall.Error, match=r"(?s)reference raised: AttributeError.*batch.image"):
        closecall.compare(worker, torch.neg, torch.ones(2), {"gain": 1})


CASE = """
import closecall, torch

SHIFT = torch.rand(4)

def build():
    print("noise")
    return lambda x: x.exp()

def loss(output):
    return (output + SHIFT).square().sum()

def case():
    x = torch.randn(4, requires_grad=True)
    worker = closecall.Process(f"{__file__}:build")
    return {"reference": build(), "candidate": worker, "args": x, "loss": loss}
"""


@pytest.mark.slow
def test_a_case_file_can_be_its_own_target(tmp_path):
    (tmp_path / "case.py").write_text(CASE)
    command = [sys.executable, "-m", "closecall", "run", "case.py", "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    assert json.loads(done.stdout)["verdict"] == "identical"
