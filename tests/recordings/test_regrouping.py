"""Recorded weights in other layouts: a wrong gradient is found, and sums alone never pass."""

import pytest
import torch
from torch import nn

import closecall
from tests.core.test_regrouping import Part, Reordered, Split


@pytest.fixture
def judged(tmp_path):
    def judge(reference, candidate, shape, dtype=torch.float32):
        x = torch.randn(shape)
        for name, model, given in (("a", reference, x), ("b", candidate.to(dtype), x.to(dtype))):
            model.zero_grad()
            with closecall.record(tmp_path / name):
                model(given).square().sum().backward()
        return closecall.compare_recordings(tmp_path / "a", tmp_path / "b")

    torch.manual_seed(0)
    return judge


@pytest.mark.parametrize(("inputs", "verdict"), [(4, "rounding"), (64, "inconclusive")])
def test_a_halved_gradient_in_one_of_six_parts(judged, inputs, verdict):
    whole = nn.Linear(inputs, 48)
    nn.init.zeros_(whole.bias)
    split = Split(whole, 6, heads=2)
    report = judged(whole, split, (32, inputs))
    assert report.verdict == verdict, report
    assert ("other layouts" in str(report)) == (verdict == "inconclusive")
    for faulty in ("weight", "bias"):
        split.parts[3].faulty = faulty
        report = judged(whole, split, (32, inputs))
        assert (report.verdict, report.culprit.phase) == ("different", "backward"), report
        assert report.culprit.module == "parts.3"
    split.parts[3].faulty = None
    split.parts[1].weight.requires_grad_(False)
    assert judged(split, whole, (32, inputs)).verdict == "different"


def test_parts_that_were_cast_are_found_by_their_sums(judged):
    whole = nn.Linear(64, 48)
    report = judged(whole, Split(whole, 3), (32, 64), torch.bfloat16)
    assert report.verdict == "inconclusive"
    assert any(t.kind == "gradient" and t.name == "weight" for t in report.tensors)


def test_a_reshaped_weight_is_compared_by_its_sketch(judged):
    conv, linear = nn.Conv2d(3, 8, 4), Part(48, 8)
    linear.load_state_dict({"weight": conv.weight.flatten(1), "bias": conv.bias})
    reference, candidate = nn.Sequential(conv, nn.Flatten()), nn.Sequential(nn.Flatten(), linear)
    report = judged(reference, candidate, (20, 3, 4, 4))
    assert report.passed, report
    linear.faulty = "weight"
    assert judged(reference, candidate, (20, 3, 4, 4)).verdict == "different"


def test_a_zero_bias_whose_weight_has_its_rows_in_another_order(judged):
    model = nn.Linear(16, 48)
    nn.init.zeros_(model.bias)
    assert judged(model, Reordered(model, (1, 3, 4, 4)), (8, 16)).verdict == "inconclusive"


def test_a_weight_transposed_by_mistake(judged):
    model, port = nn.Linear(32, 32), nn.Linear(32, 32)
    port.load_state_dict({"weight": model.weight.T, "bias": model.bias})
    report = judged(model, port, (8, 32))
    assert (report.verdict, report.culprit.tensor) == ("different", "weight")
