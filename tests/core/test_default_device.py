"""People set a GPU as the default device. `meta` shows any tensor of ours that follows it."""

import copy

import pytest
import torch

import closecall
from tests.core.models import batch, mlp, rewritten


def recordings(model, port, x, folder):
    for name, side in {"a": model, "b": port}.items():
        with closecall.record(folder / name):
            side(x).square().sum().backward()
    return closecall.compare_recordings(folder / "a", folder / "b")


def training(model, port, x, folder):
    return closecall.compare_training(
        *(model, port, [x.detach()] * 2),
        loss=lambda model, x: model(x).square().sum(),
        optimizer=torch.optim.SGD,
    )


def checkpoint(model, port, x, folder):
    port.norm.bias.data.zero_()
    torch.save(port.state_dict(), folder / "port.pt")
    return closecall.compare_state(model, folder / "port.pt")


def shrinking(model, port, x, folder):
    reproducer = closecall.shrink(model, port, x, budget=5)
    assert reproducer.verified
    return reproducer.report


def comparison(model, port, x, folder):
    report = closecall.compare(model, copy.deepcopy(port).bfloat16(), x)
    report.save(folder / "report.html")
    assert "could not be measured" not in (folder / "report.html").read_text()
    return report


@pytest.mark.parametrize("study", [comparison, recordings, training, checkpoint, shrinking])
def test_the_default_device_changes_nothing(study, tmp_path):
    model, x = mlp(), batch()
    port = rewritten(model)
    port.norm.eps = 1e-6
    with torch.device("meta"):
        report = study(model, port, x, tmp_path)
    assert (report.verdict, report.culprit.module) == ("different", "norm")
