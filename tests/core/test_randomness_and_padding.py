import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import compare
from tests.core.models import SEEDS, Apply, batch, mlp, rewritten

DRAWS = {
    "dropout": nn.Dropout(0.3),
    "native dropout": Apply(lambda h: torch.native_dropout(h, 0.3, True)[0]),
    "normal": Apply(lambda h: h + torch.normal(h.detach(), 0.1)),
    "rrelu": nn.RReLU(),
    "gumbel": Apply(F.gumbel_softmax),
    "numpy": Apply(lambda h: h * np.random.rand()),
    "python": Apply(lambda h: h * random.random()),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_both_sides_get_the_same_draws(draw):
    model, x = mlp(act=DRAWS[draw]), batch()
    assert compare(model, model, x).verdict == "identical"
    port = rewritten(model)
    for seed in SEEDS:
        assert compare(model, port, x, seed=seed).verdict == "rounding"
    port.norm.eps = 2e-5
    assert compare(model, port, x).culprit.module == "norm"


def test_another_order_of_draws_is_inconclusive_and_says_so():
    report = compare(
        lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x.T.contiguous(), 0.5).T, batch()
    )
    assert report.verdict == "inconclusive"
    assert "another order" in report.cause


def test_a_random_pick_can_be_a_near_tie():
    report = compare(
        lambda x: (x / 0.7).softmax(-1).multinomial(1),
        lambda x: (x / 0.7).log_softmax(-1).exp().multinomial(1),
        torch.randn(2000, 50).bfloat16(),
    )
    assert report.verdict == "rounding"


def test_another_rate_is_different():
    report = compare(lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x, 0.4), batch())
    assert report.verdict == "different"


def test_an_unseeded_generator_is_not_passed():
    def noisy(x):
        return x + 1e-3 * torch.from_numpy(np.random.default_rng().random(x.shape)).float()

    assert not compare(noisy, noisy, batch()).passed


def attention(fill):
    def run(x, keep):
        scores = (x @ x.mT).masked_fill(~(keep[:, :, None] & keep[:, None]), fill)
        return scores.softmax(-1).nan_to_num() @ x

    return run


def test_differences_in_padding_alone_point_to_select():
    x, keep = torch.randn(3, 10, 8), torch.arange(10) < torch.tensor([10, 6, 3])[:, None]
    sides = attention(-1e30), attention(-torch.inf)
    report = compare(*sides, (x, keep))
    assert report.verdict == "different"
    assert "only the positions that args[1] masks" in report.cause
    assert "select=" in str(report)
    assert compare(*sides, (x, keep), select=lambda y: y[keep]).passed
