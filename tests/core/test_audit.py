"""`audit`, and the audit of single kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from closecall import audit, compare
from tests.core.models import Apply, batch, mlp, named


def one_pass_norm(h):
    mean = h.mean(-1, keepdim=True)
    return (h - mean) * ((h * h).mean(-1, keepdim=True) - mean * mean).rsqrt()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_sound_model_is_rounding(dtype):
    report = audit(mlp(dtype, nn.Sequential(nn.ReLU(), nn.BatchNorm1d(32))), batch(dtype, 64))
    assert (report.verdict, report.culprit) == ("rounding", None)


def test_places_are_ranked_by_the_bits_they_lose():
    model = named(
        up=nn.Linear(16, 32),
        mild=Apply(lambda h: one_pass_norm(h + 3)),
        severe=Apply(lambda h: one_pass_norm(h + 300)),
    )
    report = audit(model, batch(), backward=False)
    assert (report.verdict, report.culprit.module) == ("imprecise", "severe")
    rows = report.to_dict()["tables"][0]["rows"]
    assert [row[0] for row in rows] == sorted((row[0] for row in rows), reverse=True)
    assert "mild" in [row[1] for row in rows]


def test_overflow_is_placed():
    model = mlp(torch.float16, Apply(lambda h: (200 * h).square().sqrt() / 200))
    report = audit(model, batch(torch.float16), backward=False)
    assert (report.verdict, report.culprit.module) == ("imprecise", "act")
    assert "overflows float16" in report.cause


def test_what_cannot_be_measured_is_inconclusive():
    assert audit(mlp(torch.float64), batch(torch.float64)).verdict == "inconclusive"
    report = audit(lambda x: torch.from_numpy(x.numpy() * 2), torch.randn(4))
    assert report.verdict == "inconclusive"
    assert "NumPy" in report.to_dict()["unchecked"][0]


def test_a_kernel_that_only_drifts_is_imprecise():
    report = compare(
        lambda ids, w: F.one_hot(ids, 2).to(w.dtype) @ w,
        F.embedding,
        (torch.randint(2, (50_000,)), torch.randn(2, 16).bfloat16().requires_grad_()),
        loss=lambda y: y.float().sum(),
    )
    assert (report.verdict, report.culprit.op) == ("imprecise", "aten.embedding_dense_backward")
    assert "kernel" in report.cause


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 2), (torch.bfloat16, 1.07)])
def test_a_kernel_that_is_wrong_in_one_dtype_is_different(dtype, factor):
    def sinh(x):
        return (x.exp() - (-x).exp()) / 2

    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("sinh", lambda x: sinh(x) * (factor if x.dtype is dtype else 1), "CPU")
        report = compare(sinh, torch.sinh, 1 + torch.rand(64, dtype=dtype))
    finally:
        library._destroy()
    assert (report.verdict, report.culprit.op) == ("different", "aten.sinh")


def test_a_scatter_that_stalls_is_imprecise_and_not_wrong():
    def counted(dtype):
        def count(index, ones):
            total = torch.zeros(16, dtype=dtype)
            return total.index_put((index,), ones.to(dtype), accumulate=True).bfloat16()

        return count

    args = torch.randint(16, (30_000,)), torch.ones(30_000, dtype=torch.bfloat16)
    assert compare(counted(torch.float32), counted(torch.bfloat16), args).verdict == "imprecise"
