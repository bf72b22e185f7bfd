"""Elements far below their tensor's noise are judged by their own size."""

import pytest
import torch
from torch.nn import functional as F

from closecall import compare


def logits(rows=8):
    return 15 * torch.randn(rows, 50, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rows", [8, 2000])
@pytest.mark.parametrize("floor", [lambda p: p.clamp(min=1e-20), lambda p: p + 1e-30])
def test_a_floor_under_the_tail_of_a_softmax(floor, rows):
    pair = lambda x: x.softmax(-1), lambda x: floor(x.softmax(-1)), logits(rows)
    report = compare(*pair)
    assert (report.verdict, report.culprit.tensor) == ("different", "output")
    assert "small elements far apart" in str(report)
    assert compare(*pair, min_effect=1).passed


def test_a_floor_that_nothing_reaches():
    assert compare(torch.sigmoid, lambda x: x.sigmoid().clamp(min=1e-20), logits() / 15).passed


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (lambda x: x.softmax(-1), lambda x: x.log_softmax(-1).exp()),
        (lambda x: (-x).sigmoid(), lambda x: 1 - x.sigmoid()),
        (F.gelu, lambda x: x * torch.special.erfc(x * -(0.5**0.5)) / 2),
        (lambda x: x.relu() + (-x.abs()).exp().log1p(), lambda x: (1 + x.exp()).log()),
        (lambda x: (x + 0.1 - x - 0.1) + x.relu(), lambda x: (x - 0.1 - x + 0.1) + x.relu()),
    ],
)
def test_tails_that_one_form_loses_are_the_same_maths(reference, candidate, dtype):
    assert compare(reference, candidate, logits(200).to(dtype)).verdict == "rounding"
